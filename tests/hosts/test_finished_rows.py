"""A run's batch sheds the rows that have ended, and its traces stay what they were."""

import numpy as np
import pytest
import tiny

import stepdiv
from stepdiv.hosts import loading
from stepdiv.toolkit.runs.engine_transformers import TransformersEngine
from stepdiv.toolkit.runs.run_config import Sampling

PROMPTS = [list(range(40 + 7 * i, 43 + 8 * i)) for i in range(8)]


def generated(model, sampled):
    """The size of the batch in each forward pass of the engine, once its traces are checked."""
    model.generation_config.eos_token_id = list(range(0, 300, 12))
    with stepdiv.record(model, tiny.tokenizer()) as plain:
        loading.generate(model, tiny.tokenizer(), PROMPTS, 1, max_new_tokens=24, do_sample=sampled)
    sizes = []
    model.get_output_embeddings().register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    engine = TransformersEngine(model, tiny.tokenizer())
    traces = engine.generate(PROMPTS, Sampling(24, sampled), [1])
    for trace, expected in zip(traces, plain.traces, strict=True):
        assert list(trace.token_ids) == list(expected.token_ids)
        assert trace.finish_reason == expected.finish_reason
        np.testing.assert_allclose(trace.tokens["entropy"], expected.tokens["entropy"], atol=1e-4)
    lengths = [len(trace.token_ids) for trace in traces]
    assert len(set(lengths)) > 1
    return sizes, lengths


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize(
    ("kind", "more"), [("llama", {}), ("mistral", {"sliding_window": 6}), ("mixtral", {})]
)
def test_each_pass_has_only_the_rows_that_go_on(kind, more, sampled):
    sizes, lengths = generated(tiny.model(kind, **more), sampled)
    assert sizes == [sum(length > i for length in lengths) for i in range(max(lengths))]


@pytest.mark.parametrize(
    ("kind", "more"), [("t5", {}), ("lfm2", {"layer_types": ["conv", "full_attention"]})]
)
def test_a_model_with_other_state_keeps_its_batch(kind, more):
    sizes, _ = generated(tiny.model(kind, **more), sampled=True)
    assert set(sizes) == {len(PROMPTS)}
