"""How a tracker's time and memory grow with the tokens and with the steps."""

import pytest
import torch
from made_up import tokenizer_of
from memory import peak_mb
from racing import DEVICE, Whole, race, rotation

import stepdiv

WIDTH, ROWS = 151_936, 4
SIZES = [(2000, 20), (20_000, 20), (2000, 200), (20_000, 200)]


@pytest.mark.headline
def test_growth(benchmark):
    inputs, tokenizer = rotation(ROWS, WIDTH, torch.float32), tokenizer_of(WIDTH)
    ids = torch.zeros(ROWS, dtype=torch.int64, device=DEVICE)

    def track(tokens, steps):
        tracker = stepdiv.Tracker(tokenizer, steps=tokens // steps)
        for t in range(tokens):
            tracker.update(inputs[t % len(inputs)], ids)
        assert [(t.n_tokens, t.n_steps) for t in tracker.finish()] == [(tokens, steps)] * ROWS

    works = {f"{t} tokens, {s} steps": lambda t=t, s=s: track(t, s) for t, s in SIZES}
    contenders = {name: Whole(work) for name, work in works.items()}
    times = race(benchmark, contenders, rounds=3)
    for name, work in works.items():
        times[name]["peak_mb"] = peak_mb(work)
    benchmark.extra_info.update(op="growth", width=WIDTH, rows=ROWS, contenders=times)
