"""What a tracker may not do: wait for the device, bring logits to the host, or keep them."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import toy
from stepping import assert_steps
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stepdiv
from stepdiv.hosts.cutting import ConfidenceCut, Windows
from stepdiv.tracking import counts

WIDTH = 5000


class Remote(torch.Tensor):
    """Holds real values, and claims to be on another device, so that every read can be seen."""

    @staticmethod
    def __new__(cls, held):
        made = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device="meta"
        )
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError("used outside Accelerator")


class Accelerator(TorchDispatchMode):
    """Plays a device on "meta", and lists what makes the host wait and what is copied to it."""

    def __init__(self):
        super().__init__()
        self.waits, self.downloads = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        remote = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Remote)]
        stays = bool(remote)
        if kwargs.get("device") is not None:
            stays, kwargs["device"] = kwargs["device"].type == "meta", torch.device("cpu")
        if name == "copy_":
            stays = isinstance(args[0], Remote)
        masks = name.startswith("index") and any(t.dtype == torch.bool for t in remote[1:])
        if remote and (
            masks or name in ("_local_scalar_dense", "nonzero", "equal", "masked_select")
        ):
            self.waits.append(name)
        if remote and not stays and name in ("copy_", "_to_copy"):
            self.downloads.append(remote[-1].numel())
            if not (kwargs.get("non_blocking") or args[2:] == (True,)):
                self.waits.append(name)
        held = torch.utils._pytree.tree_map_only(Remote, lambda t: t.held, (args, kwargs))
        result = func(*held[0], **held[1])
        if name.endswith("_"):
            return args[0]
        if not stays:
            return result
        return torch.utils._pytree.tree_map_only(torch.Tensor, Remote, result)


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


def test_a_cut_is_decided_on_the_device():
    tracker = stepdiv.Tracker(toy.tokenizer(), confidence_k=2)
    logits = torch.tensor([[0.9, 0.1], [0.5, 0.5]]).log()
    with Accelerator() as device:
        windows, fallen = Windows(ConfidenceCut(1, window=2), tracker, Remote(logits)), []
        for _ in range(2):
            windows.observe(Remote(logits))
            fallen.append(windows.fallen().held)
    assert device.waits == device.downloads == []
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


MEASURE = """
import re, sys, torch, stepdiv
sys.path.insert(0, {tests!r})
import toy
from stepdiv.ops.samples import peaked_logits

def status(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6

tokenizer, logits = toy.tokenizer(), peaked_logits(4, 151_936)
{prepare}
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
{work}
print(status("VmHWM") - before)
"""


def peak_mb(work, prepare=""):
    if sys.platform != "linux":
        pytest.skip("reads the peak from /proc")
    script = MEASURE.format(tests=str(Path(toy.__file__).parent), work=work, prepare=prepare)
    return float(subprocess.check_output([sys.executable, "-P", "-c", script]))


def test_two_thousand_tokens_add_under_150_mb():
    work = """
tracker = stepdiv.Tracker(tokenizer)
for token in toy.encode(("a" * 99 + "\\n") * 20):
    tracker.update(logits, [token] * 4)
assert [(t.n_tokens, t.n_steps) for t in tracker.finish()] == [(2000, 20)] * 4
"""
    assert 40 < peak_mb(work) < 150  # the 80 distributions alone are 49 MB


def test_native_ops_copy_no_view():
    work = "stepdiv.token_stats(view, confidence_k=20); stepdiv.divergences(view, view)"
    prepare = "view = torch.ones(16, 17, 151_999).bfloat16()[:, :-1, :151_936].transpose(0, 1)"
    assert peak_mb(work, prepare) < 20  # the view is 78 MB


def test_memory_grows_by_bytes_a_token():
    def held(tokens):
        tracker, logits = stepdiv.Tracker(toy.tokenizer(), steps=10_000), torch.zeros(8, WIDTH)
        with torch.profiler.profile(profile_memory=True) as profile:
            for _ in range(tokens):
                tracker.update(logits, torch.zeros(8, dtype=torch.int64))
        return sum(event.self_cpu_memory_usage for event in profile.events())

    assert 0 < (held(4096) - held(256)) / (8 * (4096 - 256)) < 64
