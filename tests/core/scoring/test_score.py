import numpy as np
import pytest
import real
import torch
import toy
from checking import assert_close
from real import inputs
from transformers import (
    AutoModelForCausalLM,
    CohereConfig,
    Gemma2Config,
    LlamaConfig,
    MistralConfig,
)

import stepdiv
from stepdiv.core.scoring import answer_probe, split_model
from stepdiv.core.scoring.cpu_products import quick_products

CHAT = [{"role": "user", "content": "What is 12 + 30?"}]
SIZES = {"vocab_size": 300, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 200}


def tiny(config=LlamaConfig, **changes):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config(**SIZES | changes)).eval()


def tiny_with_a_real_tokenizer():
    tokenizer = real.load()[1]
    return tiny(vocab_size=len(tokenizer)), tokenizer


def all_logits(model, trace):
    ids = torch.tensor([[*trace.prompt_ids, *trace.token_ids]], device=model.device)
    with torch.no_grad():
        return model(ids).logits[0, len(trace.prompt_ids) - 1 : -1]


def assert_near(got, want):
    """The model's own rounding differs between a cached and a whole forward pass."""
    for table in ("tokens", "steps", "csd", "sfc"):
        for name, values in getattr(want, table).items():
            if isinstance(values, list):
                assert getattr(got, table)[name] == values
            else:
                np.testing.assert_allclose(getattr(got, table)[name], values, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", [real.SMOL, real.T5])
def test_equals_what_was_recorded(name):
    model, tokenizer = real.load(name)
    with stepdiv.record(model, tokenizer) as recording:
        model.generate(**inputs(name=name), max_new_tokens=10)
    scored = stepdiv.score(model, tokenizer, real.PROMPTS, [t.token_ids for t in recording.traces])
    for got, want in zip(scored, recording.traces, strict=True):
        assert_near(got, want)
        assert got.settings | {"sampling": {"temperature": 0}} == want.settings
        assert got.prompt_ids.tolist() == want.prompt_ids.tolist()


@pytest.mark.parametrize(
    ("config", "changes"),
    [
        (LlamaConfig, {}),
        (Gemma2Config, {"final_logit_softcapping": 1.0, "head_dim": 8}),
        (CohereConfig, {"logit_scale": 0.25}),
    ],
)
def test_the_head_runs_in_chunks_and_keeps_its_cap_or_scale(monkeypatch, config, changes):
    monkeypatch.setattr(split_model, "LOGITS_AT_ONCE", 8 * 300)
    model, sizes = tiny(config, **changes), []
    with model.lm_head.register_forward_hook(lambda m, x, y: sizes.append(y.numel())):
        traces = stepdiv.score(model, toy.tokenizer(), ["q", "long"], ["ab\ncd\n" * 4, "x\ny"])
    assert max(sizes) <= 8 * 300
    for trace in traces:
        toy.assert_numbers(trace, all_logits(model, trace))


def test_a_statistic_of_ones_own():
    model, lowest = tiny(), {"lowest": lambda logits: logits.amin(-1)}
    for trace in stepdiv.score(
        model, toy.tokenizer(), ["q"] * 2, ["a\nb", ["c", "de"]], extra_stats=lowest
    ):
        assert_close(trace.tokens["lowest"], all_logits(model, trace).amin(-1))


def test_given_steps_stay_as_given():
    steps = ["one\ntwo", "3 ", "$$"]
    given, ruled, empty = stepdiv.score(tiny(), toy.tokenizer(), ["q"] * 3, [steps, "a\nb", ""])
    assert given.steps["text"] == ["one\ntwo\n", "3 ", "$$"]
    toy.assert_numbers(given, all_logits(tiny(), given))
    assert (ruled.n_steps, ruled.finish_reason, empty.n_tokens) == (2, None, 0)


@pytest.mark.parametrize(("exclude", "left"), [(r"<<.*?>>", "a7"), (("<<", ">>"), "a<<7")])
def test_excluded_spans(exclude, left):
    (trace,) = stepdiv.score(tiny(), toy.tokenizer(), ["q"], ["a<<3+4>>7"], exclude=exclude)
    assert "".join(np.array(trace.tokens["text"])[trace.tokens["included"]]) == left
    toy.assert_numbers(trace, all_logits(tiny(), trace), trace.tokens["included"])


def test_a_conversation_counts_the_assistant_alone():
    model, tokenizer = tiny_with_a_real_tokenizer()
    reply = [
        {"role": "assistant", "content": "Let me see.\nadd(12, 30)"},
        {"role": "tool", "content": "result:\n42"},
        {"role": "assistant", "content": "It is 42."},
    ]
    trace, one, plain = stepdiv.score(
        model, tokenizer, [CHAT] * 3, [reply, reply[:1], reply[0]["content"]]
    )
    counted = "".join(np.array(trace.tokens["text"])[trace.tokens["included"]])
    assert counted == "Let me see.\nadd(12, 30)It is 42."
    assert "result:\n42" in trace.text
    assert trace.steps["turn"].tolist() == [0, 0, 1]
    assert_near(one, plain)


def test_turns_join_into_one_trace():
    first, second = stepdiv.score(tiny(), toy.tokenizer(), ["q", "r"], ["a\nb", "c\nd\ne"])
    joined = stepdiv.join([first, second])
    assert joined.steps["turn"].tolist() == [0, 0, 1, 1, 1]
    assert joined.tokens["step"].tolist() == [0, 0, 1, 2, 2, 3, 3, 4]
    np.testing.assert_equal(joined.csd["js"], [*first.csd["js"], np.nan, *second.csd["js"]])
    np.testing.assert_equal(joined.sfc["js"], [np.nan, np.nan, *second.sfc["js"]])
    second.settings["steps"] = "sentence"
    with pytest.raises(ValueError, match="differ in steps"):
        stepdiv.join([first, second])


@pytest.mark.parametrize(
    "model",
    [tiny(), tiny(MistralConfig, sliding_window=4), tiny(CohereConfig, logit_scale=0.25)],
    ids=["tree", "sliding", "scaled"],
)
def test_the_answer_probe_equals_asking_after_each_step(monkeypatch, model):
    monkeypatch.setattr(answer_probe, "_BRANCHES_AT_ONCE", 2)
    tokenizer, responses = toy.tokenizer(), ["a\nb 3\nso 42", "7", "none", ""]
    traces = stepdiv.score(model, tokenizer, ["qq", "q", "q", "q"], responses, answer_probe="A: ")
    assert [trace.answer for trace in traces] == ["42", "7", None, None]
    assert np.isnan(traces[2].steps["answer/logprob"]).all()
    for trace, prompt in zip(traces[:2], ["qq", "q"], strict=True):
        asked = ["".join(trace.steps["text"][:i]) for i in range(trace.n_steps + 1)]
        asked[-1] += "\n"
        direct = stepdiv.score(
            model, tokenizer, [f"{prompt}{x}A: " for x in asked], [trace.answer] * len(asked)
        )
        logprobs = [each.tokens["logprob"].sum() for each in direct]
        assert trace.steps["answer/logprob"] == pytest.approx(logprobs[1:], abs=1e-4)
        assert trace.steps["answer/logprob_before"] == pytest.approx(logprobs[:-1], abs=1e-4)
        firsts = torch.stack([all_logits(model, each)[0] for each in direct[1:]])
        between = stepdiv.pairwise_divergences(firsts).js
        assert_close(trace.csd["answer/js"], between.diagonal(1))
        assert_close(trace.sfc["answer/js"], between[:-1, -1])


def test_hidden_states_are_step_means():
    model = tiny(num_hidden_layers=4)
    trace, empty = stepdiv.score(model, toy.tokenizer(), ["q"] * 2, ["a1\nc", ""], hidden_states=3)
    with torch.no_grad():
        states = model(
            torch.tensor([toy.encode("qa1\nc")]), output_hidden_states=True
        ).hidden_states
    assert_close(trace.steps["hidden"], torch.stack([states[3][0, 1:4].mean(0), states[3][0, 4]]))
    assert_close(trace.steps["hidden/digits"], [states[3][0, 2], [np.nan] * 16])
    assert_close(trace.steps["hidden/last"], states[3][0, 3:])
    assert empty.steps["hidden"].shape == (0, 16)


@pytest.mark.parametrize(
    ("prompts", "responses", "message"),
    [
        ("q", "a", "must be lists"),
        (["q"], [], "1 prompts and 0 responses"),
        (["q", "q" * 200], ["a", "a"], "text 1: .* 201 tokens.* holds 200"),
        (["q"], [[5, 999]], "token id 999"),
        (["q"], [["a", ""]], "step 1"),
        (["q"], [None], "got NoneType"),
        ([""], ["a"], "prompt is empty"),
        ([CHAT], ["a"], "no chat template"),
    ],
)
def test_wrong_input(prompts, responses, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stepdiv.score(tiny(), toy.tokenizer(), prompts, responses)


def test_text_is_cut_into_the_tokens_that_the_model_writes():
    model, tokenizer = tiny_with_a_real_tokenizer()
    (trace,) = stepdiv.score(model, tokenizer, [CHAT], ["So:\n\n12"])
    assert trace.tokens["text"] == ["So", ":", "\n\n", "1", "2"]


def test_padding_after_an_end_token_is_dropped():
    ids = [*toy.encode("ab"), *toy.encode("<eos><eos><pad>")]
    (trace,) = stepdiv.score(tiny(), toy.tokenizer(), ["q"], [ids])
    assert (trace.token_ids.tolist(), trace.finish_reason) == (ids[:3], "stop")


@pytest.mark.parametrize("shape", [(1, 99), (1, 100), (3, 43), (256,)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_large_products_on_a_cpu_are_right(shape, has_bias):
    torch.manual_seed(0)
    layer, states = torch.nn.Linear(64, 1025, has_bias), torch.randn(*shape, 128)[..., ::2]
    with torch.no_grad():
        with quick_products(states.device):
            product = layer(states)
        torch.testing.assert_close(product, layer.double()(states.double()).float())
