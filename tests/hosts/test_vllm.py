"""`stepdiv.vllm` against a stand-in of vLLM. test_vllm_engine.py runs the real one."""

import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toy
import vllm_stand_in
from remote import Accelerator
from vllm_stand_in import LLM, SamplingParams, logits_of

import stepdiv
from stepdiv.core.trace import window_means
from stepdiv.core.tracking import distributions
from stepdiv.hosts.vllm_requests import default_rows, default_sfc_memory_mb
from stepdiv.vllm import engine_arguments, generate


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    vllm_stand_in.install(monkeypatch)


def assert_right(trace):
    toy.assert_numbers(trace, logits_of(trace.prompt_ids.tolist(), None)[: trace.n_tokens])


def assert_as_if_alone(trace, seed=None, **options):
    logits = logits_of(trace.prompt_ids.tolist(), seed)[: trace.n_tokens]
    alone = toy.track(trace.token_ids.tolist(), logits=logits, **options)
    for table in ("tokens", "steps", "csd", "sfc"):
        np.testing.assert_equal(getattr(trace, table), getattr(alone, table))


@pytest.mark.parametrize(
    ("seed", "max_rows", "options"),
    [
        (0, None, {}),
        (1, 2, {"sfc": False}),
        (2, 10, {"steps": 2, "token_classes": ["numbers"], "confidence_k": 3}),
    ],
)
def test_no_state_crosses_requests(seed, max_rows, options):
    llm = LLM(seed=seed, **engine_arguments(max_rows=max_rows, **options))
    scripts = ["a1\nb\n$", "a\nb<eos>", "<eos>", "x\n"]
    prompts = [f"a prompt of several chunks|{script}" for script in scripts]
    params = SamplingParams(n=3, seed=5, max_tokens=9, extra_args={"own": 1})
    traces = generate(llm, prompts, params)
    ends = [("a1\nb\n$a1\n", "length"), ("a\nb", "stop"), ("", "stop"), ("x\n" * 4 + "x", "length")]
    assert [(t.text, t.finish_reason, t.sample) for t in traces] == [
        (*end, sample) for end in ends for sample in range(3)
    ]
    assert (traces[0].prompt, traces[0].settings["model"]) == (prompts[0], "some/toy")
    for trace in traces:
        assert_as_if_alone(trace, 5 + trace.sample, **options)
    assert min(llm.events["preemptions"], llm.events["chunks"], llm.events["stepdiv_collect"]) > 2
    assert params == SamplingParams(n=3, seed=5, max_tokens=9, extra_args={"own": 1})


def test_what_is_decoded_past_a_stop_string_is_left_out():
    cases = [
        ("a\nbbc;d", {"stop": ["bc", ";"]}, "a\nbbc"),
        ("a\nbé!", {"stop": ["é"]}, "a\nbé"),
        ("a\nb<sep>cd", {"stop": ["bc"]}, "a\nbc"),
        ("a\nb<sep>c", {"stop": ["<sep>"], "skip_special_tokens": False}, "a\nb"),
        ("a\nbbbc", {"stop": ["bb"], "min_tokens": 4}, "a\nbbb"),
        ("a\nbbbc", {"stop": ["bb"], "min_tokens": 3}, "a\nbb"),
        ("a\nb", {"stop": ["z"], "max_tokens": 4}, "a\nba"),
    ] * 3
    params = [SamplingParams(**options) for _, options, _ in cases]
    traces = generate(LLM(**engine_arguments()), [f"|{case[0]}" for case in cases], params)
    assert [trace.text for trace in traces] == [case[2] for case in cases]
    for trace in traces:
        assert_as_if_alone(trace)


def test_the_gpu_kernel_gives_the_same():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    llm = LLM(seed=1, device=device, **engine_arguments(backend="triton", max_rows=1))
    for trace in generate(llm, ["|a\nb", "|c<eos>"], SamplingParams(max_tokens=3)):
        assert_right(trace)


def test_no_token_makes_the_host_wait(monkeypatch):
    event = SimpleNamespace(synchronize=lambda: None)  # an old one, as test_costs.py shows
    stream = SimpleNamespace(record_event=lambda: event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    with Accelerator() as device:
        llm = LLM(device="meta", **engine_arguments())
        step, waits = llm.step, []

        def watched_step():
            device.waits.clear()
            outputs = step()
            waits.append(len(device.waits))
            return outputs

        llm.step = watched_step
        traces = generate(llm, ["|a\nb;", "|c;"], SamplingParams(stop=[";"]))
    assert set(waits) == {0}
    for trace in traces:
        assert_right(trace)


def test_distributions_come_from_what_was_reserved_and_go_back(monkeypatch):
    monkeypatch.setattr(distributions, "_LONGEST_CPU_QUEUE", 2)
    llm = LLM(**engine_arguments(steps=1, max_rows=3, sfc_memory_mb=0.012))  # ten of them
    pool = llm.processors[-1].requests._tracker._device._distributions._pool
    reserved = pool.memory
    assert len(reserved) == 2 * 3 + 10 + 2  # the last two are for the queue
    with pytest.warns(RuntimeWarning, match=r"sfc_memory_mb=0\.012") as caught:
        traces = generate(llm, ["|a"] * 3 + ["|bcd<eos>"] * 5, SamplingParams(max_tokens=20))
    assert [warning.filename for warning in caught] == [__file__]
    assert [trace.sfc_missing for trace in traces] == [True] * 3 + [False] * 5
    assert pool.memory is reserved
    assert len(set(pool.free)) == len(pool.free) == pool.used > 10
    for trace in traces:
        assert_right(trace)


def test_an_interrupted_run_leaves_the_engine_usable(monkeypatch):
    llm, calls = LLM(**engine_arguments(max_rows=2)), itertools.count()
    step = llm.step

    def interrupted():
        if next(calls) == 8:
            raise KeyboardInterrupt
        return step()

    monkeypatch.setattr(llm, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        generate(llm, ["|a\nb"] * 3)
    for trace in generate(llm, ["|c\nd"] * 3):
        assert trace.n_tokens == 16
        assert_as_if_alone(trace)


def test_tokens_that_were_not_shown_are_refused():
    llm = LLM(**engine_arguments())
    step = llm.step

    def rewriting():
        outputs = step()
        for output in outputs:
            output.outputs[0].token_ids[0] += 1
        return outputs

    llm.step = rewriting
    with pytest.raises(RuntimeError, match="differ from"):
        generate(llm, ["|a"])


def test_a_bad_prompt_is_named_before_any_is_queued():
    llm = LLM(**engine_arguments())
    with pytest.raises(ValueError, match="prompt 1: the prompt is too long"):
        generate(llm, ["|a", "|" + "a" * 100])
    with pytest.raises(TypeError, match=r"pass \[prompt\]"):
        generate(llm, "|a")
    with pytest.raises(ValueError, match="1 prompts and 2 sampling_params"):
        generate(llm, ["|a"], [SamplingParams()] * 2)
    assert not llm.events and generate(llm, []) == []


@pytest.mark.parametrize(
    ("engine", "options", "message"),
    [
        ({"speculative_config": {}}, {}, "speculative decoding.*stepdiv.score"),
        ({"enable_batch_sharded_sampling": True}, {}, "batch-sharded"),
        ({"additional_config": {}}, {}, "engine_arguments"),
        ({}, {"token_classes": ["digits"]}, "no built-in token class"),
        ({}, {"token_classes": {"own": np.ones(300)}}, "strings, numbers and lists"),
        ({}, {"sfc_memory_mb": np.inf}, "must be finite"),
        ({}, {"extra_stats": {"mine": len}}, "cannot be sent to vLLM.*stepdiv.score"),
        ({}, {"max_rows": 0}, "max_rows"),
        ({}, {"eos_token_id": 1}, "eos_token_id is not an option"),
    ],
)
def test_what_is_refused_at_start_up(engine, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LLM(**engine_arguments(**options) | engine)


def test_an_engine_without_the_processor_is_refused():
    with pytest.raises(ValueError, match="engine_arguments"):
        generate(LLM(), ["|a"])
    with pytest.raises(RuntimeError, match="lacks stepdiv's processor"):
        generate(LLM(**engine_arguments() | {"logits_processors": []}), ["|a"])


def test_an_old_or_missing_vllm_is_refused(monkeypatch):
    monkeypatch.setattr(sys.modules["vllm"], "__version__", "0.9.2")
    with pytest.raises(ImportError, match=r"or later, and this is 0\.9\.2"):
        engine_arguments()
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ImportError, match=r"\[vllm\]"):
        engine_arguments()


@pytest.mark.parametrize("seed", range(3))
def test_steps_are_reported_and_a_cut_ends_a_request(seed):
    llm, steps = LLM(seed=seed, **engine_arguments(confidence_k=3)), []
    prompts, params = [f"{i}|a\nb{i}\n" for i in range(6)], SamplingParams(max_tokens=40)
    whole = generate(llm, prompts, params)
    cut = stepdiv.ConfidenceCut.from_traces(whole, keep=0.5, window=4)
    traces = generate(llm, prompts, params, on_step=steps.append, cut=cut)
    for row, (trace, uncut) in enumerate(zip(traces, whole, strict=True)):
        assert_as_if_alone(trace, confidence_k=3)
        own = [(x.text, x.entropy) for x in steps if x.row == row]
        assert own == [*zip(trace.steps["text"], trace.steps["entropy"], strict=True)]
        low = np.flatnonzero(window_means(uncut.tokens["top_k_confidence"], 4) < cut.threshold)
        assert trace.finish_reason == ("confidence" if len(low) else "length")
        assert 0 <= trace.n_tokens - (low[0] + 4 if len(low) else 40) <= 4
    assert sum(t.n_tokens for t in traces) < 240


def test_a_callbacks_fault_loses_no_trace():
    with pytest.raises(ZeroDivisionError) as raised:
        generate(LLM(**engine_arguments()), ["|a"], on_step=lambda step: 1 / 0)
    assert_right(*raised.value.traces)


def test_memory_follows_the_number_of_sequences():
    sizes = [default_sfc_memory_mb(default_rows(n), 151_936, {}) for n in (8, 16, 256)]
    assert sizes == [389, 778, 2000]


def test_a_gate_refuses_an_adapter_that_it_was_not_fitted_with():
    llm, prompts = LLM(**engine_arguments()), [f"{i}|a<eos>" for i in range(8)]
    gate = stepdiv.Gate("length", risk=0.9).fit(generate(llm, prompts), [True] * 8)
    assert gate.predict(generate(llm, prompts[:1])).all()
    adapted = generate(llm, prompts[:1], lora_request=SimpleNamespace(lora_path="adapters/sql"))
    with pytest.raises(ValueError, match="its adapter is 'adapters/sql', and in fit it was None"):
        gate.predict(adapted)
