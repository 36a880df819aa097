"""`stepdiv.vllm` against a stand-in of vLLM. test_vllm_engine.py runs the real one."""

import copy
import itertools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toy
import vllm_stand_in
from remote import Accelerator
from stepping import assert_steps
from vllm_stand_in import LLM, SamplingParams, logits_of

import stepdiv
from stepdiv.core.trace import window_means
from stepdiv.core.tracking import distributions
from stepdiv.hosts.vllm_requests import default_rows, default_sfc_memory_mb
from stepdiv.vllm import engine_arguments, generate

ENGINES = {
    "sync": {"max_concurrent_batches": 1},
    "async": {},
    "depth 3": {"max_concurrent_batches": 3},
    "drafts, sync": {"num_speculative_tokens": 3, "max_concurrent_batches": 1},
    "drafts, depth 3": {"num_speculative_tokens": 3, "max_concurrent_batches": 3},
    "drafts, as in 0.31": {"num_speculative_tokens": 4, "trims_at_stop_strings": False},
}
every_engine = pytest.mark.parametrize("engine", ENGINES.values(), ids=ENGINES)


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
@every_engine
def test_no_state_crosses_requests(engine, seed, max_rows, options):
    llm = LLM(seed=seed, **engine, **engine_arguments(max_rows=max_rows, **options))
    scripts = ["a1\nb\n$", "a\nb<eos>", "<eos>", "x\n", "a\nb!c"]
    prompts = [f"a prompt of several chunks|{script}" for script in scripts]
    params = SamplingParams(
        n=3, seed=5, max_tokens=9, stop_token_ids=toy.encode("!"), extra_args={"own": 1}
    )
    given = copy.deepcopy(params)
    traces = generate(llm, prompts, params)
    ends = [("a1\nb\n$a1\n", "length"), ("a\nb", "stop"), ("", "stop"), ("x\n" * 4 + "x", "length")]
    ends.append(("a\nb!", "stop"))
    assert [(t.text, t.finish_reason, t.sample) for t in traces] == [
        (*end, sample) for end in ends for sample in range(3)
    ]
    assert (traces[0].prompt, traces[0].settings["model"]) == (prompts[0], "some/toy")
    for trace in traces:
        assert_as_if_alone(trace, 5 + trace.sample, **options)
    assert min(llm.events["preemptions"], llm.events["chunks"], llm.events["stepdiv_collect"]) > 2
    assert params == given
    if "num_speculative_tokens" in engine:
        assert min(llm.events["accepted"], llm.events["rejected"]) > 2


@pytest.mark.parametrize("drafts", [0, 2])
def test_tokens_that_a_preemption_drops_are_left_out(drafts):
    llm = LLM(max_concurrent_batches=3, num_speculative_tokens=drafts, **engine_arguments())
    for trace in generate(llm, ["|a\nbc"] * 6, SamplingParams(max_tokens=40)):
        assert_as_if_alone(trace)
    assert llm.events["dropped"] > 2


@every_engine
def test_what_is_decoded_past_a_stop_string_is_left_out(engine):
    cases = [
        ("a\nbbc;d", {"stop": ["bc", ";"]}, "a\nbbc"),
        ("a\nbé!", {"stop": ["é"]}, "a\nbé"),
        ("a\nb<sep>cd", {"stop": ["bc"]}, "a\nbc"),
        ("a\nb<sep>c", {"stop": ["<sep>"], "skip_special_tokens": False}, "a\nb"),
        ("a\nbbbc", {"stop": ["bb"], "min_tokens": 4}, "a\nbbb"),
        ("a\nbbbc", {"stop": ["bb"], "min_tokens": 3}, "a\nbb"),
        ("a\nb", {"stop": ["z"], "max_tokens": 4}, "a\nba"),
        ("aab\naaab", {"stop": ["aaab", "z" * 100_000]}, "aab\naaab"),
    ] * 2
    params = [SamplingParams(**options) for _, options, _ in cases]
    traces = generate(
        LLM(**engine, **engine_arguments()), [f"|{case[0]}" for case in cases], params
    )
    assert [trace.text for trace in traces] == [case[2] for case in cases]
    for trace in traces:
        assert_as_if_alone(trace)


def test_the_gpu_kernel_gives_the_same():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    arguments = engine_arguments(backend="triton", max_rows=2, steps=1)
    llm = LLM(seed=1, device=device, num_speculative_tokens=2, **arguments)
    for trace in generate(llm, ["|a\nb", "|c<eos>"], SamplingParams(max_tokens=6)):
        assert_right(trace)


def test_logits_that_are_wider_than_the_head_lose_nothing():
    (trace,) = generate(LLM(head_dtype=torch.bfloat16, **engine_arguments()), ["|a\nb"])
    assert_as_if_alone(trace)


@pytest.mark.parametrize("drafts", [0, 7])
def test_no_token_makes_the_host_wait(monkeypatch, drafts):
    """An event may be waited for only once the scheduler has read its batch."""
    with Accelerator() as device:
        llm = LLM(device="meta", num_speculative_tokens=drafts, **engine_arguments())
        step, waits = llm.step, []

        def record_event():
            batch = llm.batches[-1]

            def synchronize():
                device.waits += ["event" for unread in llm.batches if unread is batch]

            return SimpleNamespace(synchronize=synchronize)

        def watched_step():
            device.waits.clear()
            outputs = step()
            waits.append(len(device.waits))
            return outputs

        stream = SimpleNamespace(record_event=record_event)
        monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
        llm.step = watched_step
        traces = generate(llm, ["|a\nb\n", "|c;"], SamplingParams(stop=[";"], max_tokens=24))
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
        ({"use_v2_model_runner": False}, {}, "older model runner.*stepdiv.score"),
        ({"is_diffusion": True}, {}, "diffusion"),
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


def renamed(self, scores, input_batch):
    pass


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        ("sample.sampler", "Sampler", type("Sampler", (), {"__call__": renamed})),
        ("spec_decode.rejection_sampler", "RejectionSampler", None),
        ("sample.output", "SamplerOutput", vllm_stand_in.InputBatch),
        ("input_batch", "InputBatch", dict),
    ],
)
def test_a_version_whose_hook_has_moved_does_not_start(monkeypatch, module, name, value):
    contents = SimpleNamespace(**{name: value} if value else {})
    monkeypatch.setitem(sys.modules, f"vllm.v1.worker.gpu.{module}", contents)
    with pytest.raises(RuntimeError, match=rf"vLLM 0\.35\.0, whose .*{name} has moved"):
        LLM(num_speculative_tokens=2, **engine_arguments())


def test_drafts_that_would_pass_the_hook_by_are_refused():
    llm = LLM(num_speculative_tokens=2, **engine_arguments())
    llm.rejection_sampler = None
    with pytest.raises(RuntimeError, match="rejection_sampler has moved"):
        generate(llm, ["|a"])
    assert not llm.waiting


def test_a_sampler_with_no_logits_costs_the_trace_and_not_the_engine(monkeypatch):
    llm = LLM(**engine_arguments())
    with monkeypatch.context() as patch:
        patch.setattr(vllm_stand_in, "WIDTH", 0)
        patch.setattr(vllm_stand_in, "logits_of", lambda *_: torch.zeros(vllm_stand_in.CONTEXT, 0))
        with pytest.raises(RuntimeError, match="did not show its logits"):
            generate(llm, ["|a"])
    assert_as_if_alone(*generate(llm, ["|a\nb"]))


def test_sleep_takes_none_of_the_memory():
    llm = LLM(enable_sleep_mode=True, **engine_arguments())
    assert not llm.pool.tensors
    llm.sleep()
    with pytest.raises(RuntimeError, match="wake_up"):
        generate(llm, ["|a"])
    llm.wake_up()
    assert_as_if_alone(*generate(llm, ["|a\nb"]))


def test_data_parallel_ranks_keep_in_step():
    """Asking and stepping are collectives, which hang unless all ranks make them in one order."""
    together, busy = threading.Barrier(3, timeout=20), {}

    def rank(prompts):
        llm = LLM(**engine_arguments(max_rows=2))

        def collective(name, own):
            def call():
                busy[llm] = name, llm.get_num_unfinished_requests()
                together.wait()
                names, counts = zip(*busy.values(), strict=True)
                together.wait()
                assert set(names) == {name}
                return own(counts)

            return call

        step = llm.step
        llm.has_unfinished_requests = collective("ask", any)
        llm.step = collective("step", lambda counts: step())
        return generate(llm, prompts, SamplingParams(max_tokens=6))

    with ThreadPoolExecutor(3) as ranks:
        none, one, five = ranks.map(rank, [[], ["|a<eos>"], ["|a\nb"] * 5])
    assert (len(none), len(one), len(five)) == (0, 1, 5)
    for trace in one + five:
        assert_as_if_alone(trace)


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


@every_engine
def test_steps_are_reported_and_a_cut_ends_a_request(engine):
    llm, steps = LLM(**engine, **engine_arguments(confidence_k=3)), []
    most_late = 4 * (1 + engine.get("num_speculative_tokens", 0))
    prompts, params = [f"{i}|a\nb{i}\n" for i in range(6)], SamplingParams(max_tokens=40)
    whole = generate(llm, prompts, params)
    cut = stepdiv.ConfidenceCut.from_traces(whole, keep=0.5, window=4)
    traces = generate(llm, prompts, params, on_step=steps.append, cut=cut)
    assert_steps(steps, traces)
    for trace, uncut in zip(traces, whole, strict=True):
        assert_as_if_alone(trace, confidence_k=3)
        low = np.flatnonzero(window_means(uncut.tokens["top_k_confidence"], 4) < cut.threshold)
        assert trace.finish_reason == ("confidence" if len(low) else "length")
        assert 0 <= trace.n_tokens - (low[0] + 4 if len(low) else 40) <= most_late
    assert sum(t.n_tokens for t in traces) < 240


@pytest.mark.parametrize("drafts", [0, 1])
def test_a_callback_ends_its_sequence_at_the_same_token_on_every_rank(drafts):
    def run(delay):
        def on_step(step):
            steps.append(step)
            if step.row and step.index == step.row:
                time.sleep(delay)
                return stepdiv.STOP

        engine = {"distributed_executor_backend": "external_launcher"}
        llm, steps = LLM(**engine, num_speculative_tokens=drafts, **engine_arguments()), []
        return generate(llm, ["|a\n"] * 3, SamplingParams(max_tokens=40), on_step=on_step), steps

    (traces, steps), (on_a_slow_rank, _) = run(0), run(0.1)
    assert [t.n_tokens for t in traces] == [t.n_tokens for t in on_a_slow_rank]
    ends = [(t.finish_reason, t.meta.get("stopped_at_step"), t.n_tokens < 20) for t in traces]
    assert ends == [("length", None, False), ("criterion", 1, True), ("criterion", 2, True)]
    assert_steps(steps, traces)
    for trace in traces:
        assert_as_if_alone(trace)


def test_steps_go_on_past_an_end_token_that_vllm_ignores():
    steps, params = [], SamplingParams(ignore_eos=True)
    traces = generate(LLM(**engine_arguments()), ["|a\n<eos>"], params, on_step=steps.append)
    assert traces[0].n_tokens == 16
    assert_steps(steps, traces)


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
