import pytest
import real
import tiny
import torch

from stepdiv.core.scoring import prefill, shares_prefixes
from stepdiv.estimators import LocalModel
from stepdiv.estimators.models.language_model import Prompt

STORY = "A long shared beginning, as the steps of one response have. "
TEXTS = [STORY + "One? Two?", "Another.", STORY + "One?", STORY * 2, STORY + "One?", "Hi"]


@pytest.mark.parametrize(
    ("kind", "more"), [("llama", {"num_key_value_heads": 1}), ("gpt2", {}), ("qwen3", {})]
)
@torch.no_grad()
def test_each_row_of_the_cache_is_that_of_its_prompt_alone(kind, more):
    model, prompts = tiny.model(kind, **more), [*map(tiny.tokenizer().encode, TEXTS)]
    assert shares_prefixes(model)
    found = prefill(model, prompts)
    for row, ids in enumerate(prompts):
        alone = model.double()(torch.tensor([ids[:-1]]), use_cache=True).past_key_values
        for own, expected in zip(found.layers, alone.layers, strict=True):
            for name in ("keys", "values"):
                ours = getattr(own, name)[row, :, 1 - len(ids) :].double()
                torch.testing.assert_close(ours, getattr(expected, name)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "more", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"repetition_penalty": 1.5}),
        ("llama", {}, {"cache_implementation": "static"}),
        ("llama", {}, {"use_cache": False}),
        ("gemma2", {"sliding_window": 8}, {}),
        ("t5", {}, {}),
    ],
)
def test_a_batch_writes_what_each_prompt_would_alone(kind, more, settings):
    local = tiny.local(kind, **more)
    local.model.generation_config.update(**settings)
    alone = LocalModel(local.model, local.tokenizer, batch_size=1)
    assert local.write(TEXTS, 6) == alone.write(TEXTS, 6)


def test_samples_of_one_prompt_read_it_once_and_differ():
    local, sizes = tiny.local(), []
    local.model.get_input_embeddings().register_forward_hook(
        lambda module, ids, _: sizes.append(ids[0].numel())
    )
    asked = [{"role": "user", "content": STORY * 3}]
    replies = local.write([Prompt(asked, sample=i) for i in range(8)], 4, 1.0)
    assert sum(sizes) < 1.1 * len(STORY * 3) + 8 * 4
    assert len(set(replies)) > 1


def test_a_real_model_writes_the_same_in_a_batch():
    model, tokenizer = real.load()
    asked = [f"{STORY}What is the capital of {x}?" for x in ("France", "Japan", "Peru, in a word")]
    together, alone = (LocalModel(model, tokenizer, batch_size=n).write(asked, 10) for n in (3, 1))
    assert together == alone and "Paris" in together[0]
