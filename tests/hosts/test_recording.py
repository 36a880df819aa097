import threading

import pytest
import real
import torch
import toy
from checking import assert_close
from real import ORACLE, assert_match, inputs
from transformers import LlamaConfig, LlamaForCausalLM, TextIteratorStreamer

import stepdiv


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "top_k": 2},
        {"do_sample": True, "temperature": 0.5},
        {"repetition_penalty": 2.0},
        {"logits_processor": [lambda ids, scores: scores.mul_(3)]},
    ],
)
def test_logits_are_raw(settings):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=3, num_hidden_layers=1, **sizes))
    model.lm_head.register_forward_hook(lambda _, __, out: out * 0 + torch.tensor([2.0, 1, 0]))
    with stepdiv.record(model, toy.tokenizer()) as recording:
        model.generate(torch.tensor([[0]]), max_new_tokens=3, eos_token_id=None, **settings)
    (trace,) = recording.traces
    assert_close(trace.tokens["entropy"], [0.832396] * 3)
    assert trace.settings["logits"] == "raw"


def test_calls_append_in_order():
    model, tokenizer = real.load()
    with stepdiv.record(model, tokenizer, confidence_k=2) as recording:
        first = model.generate(**inputs(["A"]), max_new_tokens=2)
        model.generate(first, max_new_tokens=3, do_sample=True, num_return_sequences=2)
    assert [(t.n_tokens, t.sample) for t in recording.traces] == [(2, 0), (3, 0), (3, 1)]
    assert recording.traces[0].settings["model"] == real.SMOL
    assert "top_k_confidence" in recording.traces[0].steps


def test_any_stopping_criterion():
    model, tokenizer = real.load()
    start = inputs().input_ids.shape[1]

    def first_row_after_two(ids, scores):
        return torch.tensor([ids.shape[1] >= start + 2, False], device=ids.device)

    options = {"max_new_tokens": 5, "stopping_criteria": [first_row_after_two]}
    with stepdiv.record(model, tokenizer) as recording:
        output = model.generate(**inputs(), **options, **ORACLE)
    assert_match(recording.traces, output, tokenizer, [2, 5])
    assert [trace.finish_reason for trace in recording.traces] == ["criterion", "length"]


def test_a_streamer_on_a_thread_that_is_not_joined():
    model, tokenizer = real.load()
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    with stepdiv.record(model, tokenizer) as recording:
        arguments = {**inputs(["A"]), "max_new_tokens": 4, "streamer": streamer}
        threading.Thread(target=model.generate, kwargs=arguments).start()
        text = "".join(streamer)
    assert [trace.text for trace in recording.traces] == [text]


def test_a_wrapped_model_and_a_method_bound_earlier():
    model, tokenizer = real.load()
    generate = model.generate
    with stepdiv.record(torch.compile(model), tokenizer) as recording:
        generate(**inputs(["A"]), max_new_tokens=1)
        model.generate(**inputs(["A"]), max_new_tokens=2)
        generate(**inputs(["A"]), max_new_tokens=3)
    assert [trace.n_tokens for trace in recording.traces] == [1, 2, 3]


def test_the_model_is_left_as_it_was_after_an_exception():
    model, tokenizer = real.load()
    before = dict(vars(model))
    with pytest.raises(ZeroDivisionError), stepdiv.record(model, tokenizer) as recording:
        model.generate(**inputs(["A"]), max_new_tokens=1)
        model.generate(**inputs(["A"]), max_new_tokens=2, logits_processor=[lambda a, b: 1 / 0])
    assert vars(model) == before
    assert len(recording.traces) == 1


def test_one_thread_cannot_nest_recordings():
    model, tokenizer = real.load()
    with stepdiv.record(model, tokenizer) as outer:
        with pytest.raises(RuntimeError, match="already"), stepdiv.record(model, tokenizer):
            pass
        model.generate(**inputs(["A"]), max_new_tokens=1)
    assert len(outer.traces) == 1


def test_wrong_arguments():
    model, tokenizer = real.load()
    with pytest.raises(TypeError, match="tokenizer must be"):
        stepdiv.record(tokenizer, model)
    with pytest.raises(TypeError, match="can generate"):
        stepdiv.record(model.model, tokenizer)
