"""What a tracker may not do: wait for the device, bring logits to the host, or keep them."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import toy
from remote import Accelerator, Remote
from stepping import assert_steps

import stepdiv
from stepdiv.core.ops import backend_torch
from stepdiv.core.tracking import counts
from stepdiv.hosts.cutting import ConfidenceCut, Windows

WIDTH = 5000


@pytest.fixture
def events(monkeypatch):
    """The stand-in device has no stream. This lists the events that are recorded on one."""
    recorded, event = [], SimpleNamespace(synchronize=lambda: None, query=lambda: True)
    stream = SimpleNamespace(record_event=lambda: recorded.append(event) or event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    return recorded


def test_the_stand_in_device_sees_waits_and_copies():
    with Accelerator() as device:
        x = torch.ones(3, device="meta")
        assert (x.sum().item(), x.cpu().tolist()) == (3, [1, 1, 1])
    assert (device.waits, device.downloads) == (["_local_scalar_dense", "_to_copy"], [3])


@pytest.mark.parametrize(
    ("options", "live"), [({}, True), ({"sfc": False, "token_classes": ["numbers"]}, False)]
)
def test_updates_never_wait_and_no_logits_reach_the_host(monkeypatch, options, live):
    steps = []
    options = options | {"on_step": steps.append if live else None}
    ids, ages, now = toy.encode("a1\nb\n" * 8), [], 0

    def record_event():
        recorded = now
        return SimpleNamespace(
            synchronize=lambda: ages.append(now - recorded), query=lambda: now - recorded >= 3
        )

    stream = SimpleNamespace(record_event=record_event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    logits, tracker = toy.logits_for(ids, width=WIDTH), stepdiv.Tracker(toy.tokenizer(), **options)
    with Accelerator() as device:
        rows, include = torch.arange(2, device="meta"), torch.ones(2, device="meta").bool()
        for now, token in enumerate(ids):
            tokens = torch.full((2,), token, device="meta")
            tracker.update(Remote(logits[now].expand(2, -1)), tokens, rows, include)
        assert device.waits == []
        assert set(ages) == {counts.PERIOD}
        traces = tracker.finish()
    assert max(device.downloads) < WIDTH / 4
    toy.assert_numbers(traces[1], logits)
    if live:
        assert_steps(steps, traces)


def counted_device(monkeypatch):
    device = Accelerator()
    for name, launches in (("advance", 1), ("log_normalise", 1), ("divergences", 4)):
        kernel = device.kernel(getattr(backend_torch, name), launches)
        monkeypatch.setattr(backend_torch, name, kernel)
    return device


@pytest.mark.parametrize("sfc", [True, False])
@pytest.mark.parametrize("rows", [1, 7, 256])
def test_an_update_takes_at_most_four_operations_whatever_the_batch(monkeypatch, events, rows, sfc):
    """A step closes every 20 tokens, and the rows are staggered. Events count as operations."""
    first_tokens, (a,) = torch.arange(rows) * 7 % 20, toy.encode("a")
    tokens = torch.where(torch.arange(180)[:, None] >= first_tokens, a, -100)
    logits = toy.logits_for(range(180 + rows))
    tracker = stepdiv.Tracker(toy.tokenizer(), steps=20, sfc=sfc)
    with counted_device(monkeypatch) as device:
        for t in range(180):
            if t == 60:  # by when every row has steps to compare
                device.operations.clear()
                events.clear()
            tracker.update(Remote(logits[t : t + rows]), Remote(tokens[t]))
        assert device.operations.count("divergences") >= 4 * 5
        assert (len(device.operations) + len(events)) / 120 <= 4
        assert device.waits == []
        traces = tracker.finish()
    for row in {0, rows // 2, rows - 1}:
        toy.assert_numbers(traces[row], logits[row + first_tokens[row] : row + 180])


@pytest.mark.parametrize("sfc", [True, False])
def test_finish_takes_the_same_operations_whatever_the_batch(monkeypatch, events, sfc):
    ids, costs = toy.encode("a\nb\nc\nd\ne\n$"), []
    logits = toy.logits_for(ids)
    for rows in (2, 128):
        tracker = stepdiv.Tracker(toy.tokenizer(), sfc=sfc, max_rows=rows, sfc_memory_mb=1)
        with monkeypatch.context() as patch, counted_device(patch) as device:
            tracker.reserve(Remote(logits.new_zeros(rows, 300)))
            for token, row in zip(ids, logits, strict=True):
                tracker.update(Remote(row.expand(rows, -1)), Remote(torch.full((rows,), token)))
            device.operations.clear()
            device.waits.clear()
            traces = tracker.finish(range(rows))
        costs.append((device.operations, device.waits))
        toy.assert_numbers(traces[-1], logits)
    assert costs[0] == costs[1]
    assert len(costs[0][1]) == 3  # the counts of steps, the tokens' records and the divergences


def test_a_reserved_tracker_has_made_every_kind_of_call(monkeypatch, events):
    """A GPU backend compiles a kernel for each form of its arguments."""
    forms, compare = [], backend_torch.divergences

    def divergences(*sides):
        forms.append([(base.dtype, base.stride(), picks.data_ptr() % 16) for base, picks in sides])
        return compare(*sides)

    monkeypatch.setattr(backend_torch, "divergences", divergences)
    ids = toy.encode("a\nb\nc\nd")
    logits = toy.logits_for(ids).bfloat16()
    tracker = stepdiv.Tracker(toy.tokenizer(), max_rows=3, token_classes=["words"])
    with counted_device(monkeypatch):
        tracker.reserve(Remote(logits))
        assert len(forms) == 1
        for token, row in zip(ids, logits, strict=True):
            tracker.update(Remote(row.expand(3, -1)), [token] * 3)
        tracker.finish()
    assert len(forms) > 2 and all(form == forms[0] for form in forms)


def test_a_cut_is_decided_on_the_device(events):
    tracker = stepdiv.Tracker(toy.tokenizer(), confidence_k=2)
    logits = torch.tensor([[0.9, 0.1], [0.5, 0.5]]).log()
    with Accelerator() as device:
        windows, fallen = Windows(ConfidenceCut(1, window=2), tracker.settings, Remote(logits)), []
        for _ in range(2):
            tracker.observe(Remote(logits))
            tracker.commit(torch.zeros(2, dtype=torch.int64, device="meta"))
            windows.add(tracker.committed("top_k_confidence"))
            fallen.append(windows.fallen().held)
    assert (device.waits, device.downloads) == ([], [2])  # the two rows' counts of steps
    assert torch.stack(fallen).tolist() == [[False, False], [False, True]]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_updates_never_synchronise_a_gpu(on):
    ids, tracker = toy.encode("a1\nb\n" * 8), stepdiv.Tracker(toy.tokenizer(), backend=on.backend)
    logits, tokens = on(toy.logits_for(ids, width=WIDTH)), on(ids)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for t in range(len(ids)):
            tracker.update(logits[t : t + 1], tokens[t : t + 1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    toy.assert_numbers(tracker.finish()[0], logits)


@pytest.mark.parametrize("earlier", [0, 1, 3])
def test_no_call_is_taken_while_a_graph_is_captured(monkeypatch, earlier):
    """After one like it, a call skips the other checks."""
    ids, tracker = toy.encode("ab\ncd"), stepdiv.Tracker(toy.tokenizer())
    logits, tokens = toy.logits_for(ids), torch.tensor(ids)
    for t in range(len(ids)):
        row, token = logits[t : t + 1], tokens[t : t + 1]
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            calls = [(tracker.update, row, token), (tracker.observe, row), (tracker.commit, token)]
            for call, *arguments in calls if t == earlier else ():
                with pytest.raises(RuntimeError, match="CUDA graph is being captured"):
                    call(*arguments)
        tracker.update(row, token)
    toy.assert_numbers(tracker.finish()[0], logits)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_capture_is_noticed():
    tracker, logits = stepdiv.Tracker(toy.tokenizer()), torch.zeros(1, WIDTH, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tokens = logits.argmax(-1)
        with pytest.raises(RuntimeError, match="CUDA graph is being captured"):
            tracker.update(logits, tokens)


PEAKS = """
import re, sys, warnings, torch, stepdiv
sys.path.insert(0, sys.argv[1])
import toy
from stepdiv.core.ops.samples import peaked_logits

def status(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6

def peak(work):
    open("/proc/self/clear_refs", "w").write("5")
    before = status("VmRSS")
    work()
    print(status("VmHWM") - before)

def track(rows, text, steps, missing=False, **options):
    tracker = stepdiv.Tracker(tokenizer, **options)
    for token in toy.encode(text * steps):
        # As in a real loop, each token's logits are allocated anew, between the tracker's own.
        tracker.update(logits[:rows].clone(), [token] * rows)
    assert [(t.n_steps, t.sfc_missing) for t in tracker.finish()] == [(steps, missing)] * rows

tokenizer, logits = toy.tokenizer(), peaked_logits(4, 151_936)
view = torch.ones(16, 17, 151_999, dtype=torch.bfloat16)[:, :-1, :151_936].transpose(0, 1)
peak(lambda: (stepdiv.token_stats(view, confidence_k=20), stepdiv.divergences(view, view)))
peak(lambda: track(4, "a" * 99 + "\\n", 20))
peak(lambda: track(1, "a\\n", 150, sfc=False))
peak(lambda: track(1, "a\\n", 1500, sfc=False))
warnings.filterwarnings("ignore", "The steps kept")
peak(lambda: track(2, "a\\n", 400, missing=True, sfc_memory_mb=150))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory():
    """In a new process, whose allocator has no freed memory to hide growth in."""
    command = [sys.executable, "-P", "-c", PEAKS, Path(toy.__file__).parent]
    peaks = map(float, subprocess.check_output(command).split())
    of_a_view, of_two_thousand_tokens, few_steps, many_steps, limited = peaks
    assert of_a_view < 20  # a copy of it is 78 MB
    assert 40 < of_two_thousand_tokens < 150  # the 80 distributions alone are 49 MB
    assert many_steps < few_steps + 5 < 30
    assert 140 < limited < 150 + 15  # two rows also have 12 distributions, and the queue 3


def test_memory_grows_by_bytes_a_token():
    def held(tokens):
        tracker, logits = stepdiv.Tracker(toy.tokenizer(), steps=10_000), torch.zeros(8, WIDTH)
        drawn = torch.zeros(8, dtype=torch.int64)
        with torch.profiler.profile(profile_memory=True) as profile:
            for _ in range(tokens):
                tracker.update(logits, drawn)
        return sum(event.self_cpu_memory_usage for event in profile.events())

    assert 0 < (held(4096) - held(256)) / (8 * (4096 - 256)) < 64
