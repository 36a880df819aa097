"""The step callback and the confidence cut around `generate`, on a small random model."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import toy
from stepping import assert_steps
from transformers import LlamaConfig, LlamaForCausalLM

import stepdiv
from stepdiv.core.trace.windows import window_means
from stepdiv.hosts.cutting import ConfidenceCut

END = toy.tokenizer().eos_token_id


@functools.cache
def model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=300, num_hidden_layers=1, initializer_range=0.5, **sizes)
    return LlamaForCausalLM(config).eval()


def generate(rows=6, **arguments):
    torch.manual_seed(0)
    options = {"do_sample": True, "max_new_tokens": 24, "eos_token_id": END, "pad_token_id": END}
    options["suppress_tokens"] = list(range(200, 300))
    return model().generate(torch.arange(rows)[:, None], **options | arguments)


def recorded(*criteria, **options):
    with stepdiv.record(model(), toy.tokenizer(), **{"confidence_k": 5} | options) as recording:
        generate(stopping_criteria=list(criteria))
    return recording.traces


def test_a_recording_numbers_rows_across_calls_and_waits_only_at_its_end():
    steps, released = [], threading.Event()

    def slow(step):
        assert released.wait(60)
        steps.append(step)

    with stepdiv.record(model(), toy.tokenizer(), steps=5, on_step=slow) as recording:
        generate(2)
        with pytest.raises(ZeroDivisionError):
            generate(2, logits_processor=[lambda ids, scores: 1 / 0])
        generate(3, stopping_criteria=[lambda ids, scores: ids[:, 0] * 4 + 7 < ids.shape[1]])
        assert steps == []
        threading.Timer(0.05, released.set).start()
    assert [trace.n_tokens for trace in recording.traces[2:]] == [7, 11, 15]
    assert_steps(steps, recording.traces)


def test_a_recording_raises_the_callbacks_exception_and_keeps_its_traces():
    before = dict(vars(model()))
    recording = stepdiv.record(model(), toy.tokenizer(), on_step=lambda step: 1 / 0)
    with pytest.raises(ZeroDivisionError, match="recording's traces"), recording:
        output = generate(2)
    assert [trace.token_ids.tolist() for trace in recording.traces] == output[:, 1:].tolist()
    assert vars(model()) == before


def test_a_processor_reports_steps_and_keeps_its_traces_past_an_exception():
    steps = []

    def failing(step):
        steps.append(step)
        return 1 / (not step.last)

    processor = stepdiv.StepDivProcessor(toy.tokenizer(), steps=5, on_step=failing)
    outputs = [generate(rows, logits_processor=[processor]) for rows in (2, 1)]
    with pytest.raises(ZeroDivisionError, match="again"):
        processor.finish(outputs)
    traces = processor.finish(outputs)
    assert len(traces) == 3
    assert_steps(steps, traces)
    with pytest.raises(RuntimeError, match="no logits"):
        processor.finish(outputs)


def assert_cut_as_replayed(cut, whole, traces):
    for uncut, trace in zip(whole, traces, strict=True):
        means = window_means(uncut.tokens["top_k_confidence"], cut.window)
        (below,) = np.nonzero(means < cut.threshold)
        length = below[0] + cut.window if len(below) else uncut.n_tokens
        np.testing.assert_equal(trace.token_ids, uncut.token_ids[:length])
        assert trace.finish_reason == ("confidence" if len(below) else uncut.finish_reason)


@pytest.mark.parametrize(
    ("keep", "window", "cuts", "options"),
    [(0.5, 4, 3, {}), (0.2, 1, 4, {"temperature": 2, "width": 200}), (1, 7, 0, {})],
)
def test_the_cut_falls_where_a_replay_says(keep, window, cuts, options):
    whole = recorded(**options)
    cut = ConfidenceCut.from_traces(whole, keep=keep, window=window)
    for _ in range(2):
        traces = recorded(cut, **options)
        assert_cut_as_replayed(cut, whole, traces)
        assert [trace.finish_reason for trace in traces].count("confidence") == cuts


def test_only_a_full_window_of_whole_rows_is_cut():
    calls = iter(range(100))
    spoil = model().lm_head.register_forward_hook(
        lambda _, __, out: out.index_fill(0, torch.tensor(0), np.nan) if next(calls) == 2 else out
    )
    with spoil, stepdiv.record(model(), toy.tokenizer(), confidence_k=5) as recording:
        generate(2, do_sample=False, stopping_criteria=[ConfidenceCut(np.inf, window=4)])
    assert [trace.n_tokens for trace in recording.traces] == [7, 4]


def test_a_cut_that_cannot_be_right_is_refused():
    whole = recorded()
    with pytest.raises(RuntimeError, match=r"only inside `with stepdiv\.record"):
        generate(stopping_criteria=[ConfidenceCut(1)])
    with pytest.raises(ValueError, match="pass confidence_k"):
        recorded(ConfidenceCut(1), confidence_k=0)
    with pytest.raises(ValueError, match="confidence_k=5, and this recording has confidence_k=6"):
        recorded(ConfidenceCut.from_traces(whole, window=4), confidence_k=6)
    with pytest.raises(ValueError, match=r"another warm-up trace has temperature=2\.0"):
        ConfidenceCut.from_traces(whole + recorded(temperature=2), window=4)
    for traces in ([], recorded(confidence_k=0)):
        with pytest.raises(ValueError, match="record them with confidence_k"):
            ConfidenceCut.from_traces(traces)
    with pytest.raises(ValueError, match="keep must be a share"):
        ConfidenceCut.from_traces(whole, keep=90)
    with pytest.warns(RuntimeWarning, match="shorter window"):
        ConfidenceCut.from_traces(whole)


def test_extra_stats_are_the_same_from_every_host():
    options = {"extra_stats": {"first": lambda logits: logits[:, 0]}}
    processor = stepdiv.StepDivProcessor(toy.tokenizer(), **options)
    with stepdiv.record(model(), toy.tokenizer(), **options) as recording:
        kept = {"output_logits": True, "return_dict_in_generate": True}
        output = generate(2, logits_processor=[processor], **kept)
    expected = torch.stack(output.logits, 1)[..., 0].numpy()
    texts = output.sequences[:, :1], output.sequences[:, 1:]
    scored = stepdiv.score(model(), toy.tokenizer(), *texts, **options)
    for traces in (recording.traces, processor.finish(output), scored):
        found = [trace.tokens["first"] for trace in traces]
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("steps", "message"), [(str.split, "stepdiv.score"), ("given", "must be")])
def test_steps_that_generation_cannot_follow_are_refused(steps, message):
    for host in (functools.partial(stepdiv.record, model()), stepdiv.StepDivProcessor):
        with pytest.raises(ValueError, match=message):
            host(toy.tokenizer(), steps=steps)


def stop_row_1(step):
    return stepdiv.STOP if (step.row, step.index) == (1, 1) else True


def waiting_for(host):
    """A processor that lets the callback catch up, so that the stop falls on a known token."""
    return lambda ids, scores: (host._callback.wait(), scores)[1]


@pytest.mark.parametrize("end", [END, None])
@pytest.mark.parametrize("recorded_by", ["record", "processor"])
def test_on_step_ends_its_own_sequence_and_no_other(recorded_by, end):
    steps, whole = [], generate(3)[:, 1:].tolist()
    options = {"steps": 3, "on_step": lambda step: steps.append(step) or stop_row_1(step)}
    if recorded_by == "record":
        with stepdiv.record(model(), toy.tokenizer(), **options) as recording:
            output = generate(3, logits_processor=[waiting_for(recording)], eos_token_id=end)
        traces = recording.traces
    else:
        processor = stepdiv.StepDivProcessor(toy.tokenizer(), **options)
        hooks = {"logits_processor": [processor, waiting_for(processor)], "eos_token_id": end}
        output = generate(3, stopping_criteria=[processor.stopping_criterion], **hooks)
        traces = processor.finish(output)
    size = traces[1].n_tokens
    assert 8 <= size <= 12  # the step is final once one of the next three tokens has a letter
    assert [x.token_ids.tolist() for x in traces] == [whole[0], whole[1][:size], whole[2]]
    assert [x.finish_reason for x in traces] == ["length", "criterion", "length"]
    assert [x.meta for x in traces] == [{}, {"stopped_at_step": 1}, {}]
    assert end is None or set(output[1, 1 + size :].tolist()) == {END}
    assert_steps(steps, traces)


def test_generate_returns_once_on_step_has_ended_every_sequence():
    with stepdiv.record(model(), toy.tokenizer(), steps=3, on_step=lambda _: stepdiv.STOP) as own:
        output = generate(2, logits_processor=[waiting_for(own)])
    assert output.shape[1] - 1 == max(trace.n_tokens for trace in own.traces) < 12


def test_a_stop_is_refused_where_it_cannot_work():
    processor = stepdiv.StepDivProcessor(toy.tokenizer(), steps=3, on_step=stop_row_1)
    output = generate(2, logits_processor=[processor])
    with pytest.raises(RuntimeError, match=r"processor\.stopping_criterion"):
        processor.finish(output)
    assert [trace.finish_reason for trace in processor.finish(output)] == ["length"] * 2

    recording = stepdiv.record(model(), toy.tokenizer(), steps=3, on_step=stop_row_1)
    with pytest.raises(RuntimeError, match="beam search"), recording:
        generate(2, num_beams=2)
    with (
        pytest.raises(RuntimeError, match=r"Call recording\.generate"),
        ThreadPoolExecutor() as pool,
    ):
        guests = stepdiv.record(model(), toy.tokenizer(), steps=3, on_step=stop_row_1)
        with guests:
            pool.submit(generate, 2).result()
    assert [x.n_tokens for x in recording.traces + guests.traces] == [24] * 4
