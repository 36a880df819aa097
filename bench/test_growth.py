"""How a tracker's time and memory grow with the tokens and with the steps."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch
from made_up import tokenizer_of
from memory import peak_mb
from racing import Whole, rotation
from sizes import DEVICE, HEADLINE, TINY

import stepdiv

ROWS = 4
SIZES = [(40, 4)] if TINY else [(2000, 20), (20_000, 20), (2000, 200), (20_000, 200)]
STEP_COUNTS = [15] if TINY else [150, 1500]


def track(inputs, tokens, steps, sfc=True):
    rows = len(inputs[0])
    ids = torch.zeros(rows, dtype=torch.int64, device=DEVICE)
    tracker = stepdiv.Tracker(tokenizer_of(HEADLINE), steps=tokens // steps, sfc=sfc)
    for t in range(tokens):
        tracker.update(inputs[t % len(inputs)], ids)
    assert [(t.n_tokens, t.n_steps) for t in tracker.finish()] == [(tokens, steps)] * rows


@pytest.mark.headline
def test_growth(race):
    inputs = rotation(ROWS, HEADLINE, torch.float32)
    track(inputs, 4, 2)

    def enter(tokens, steps):
        work = partial(track, inputs, tokens, steps)
        return Whole(work, peak_mb=peak_mb(work))

    ours = {f"{t} tokens, {s} steps": partial(enter, t, s) for t, s in SIZES}
    race(ours, {}, rounds=3, op="growth", width=HEADLINE, rows=ROWS)


def peak_over(steps, sfc):
    inputs = rotation(1, HEADLINE, torch.float32)
    track(inputs, 4, 2, sfc)
    return peak_mb(partial(track, inputs, 5 * steps, steps, sfc))


@pytest.mark.headline
def test_memory_over_steps(results, monkeypatch):
    """Each size gets a new process with the usual allocator, whose fragmentation counts."""
    for name in ("MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_"):
        monkeypatch.delenv(name, raising=False)
    case = {"op": "memory", "width": HEADLINE, "rows": 1, "contenders": {}}
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for sfc in (False, True):
            for steps in STEP_COUNTS:
                peak = pool.submit(peak_over, steps, sfc).result()
                case["contenders"][f"{steps} steps, sfc={sfc}"] = {"peak_mb": peak}
                results.add(case)
