"""The kernels beside their peers and beside the memory limit."""

from types import SimpleNamespace

import numpy as np
import peers
import pytest
import torch
from made_up import tokenizer_of
from racing import BACKENDS, DEVICE, GPU, Contender, race, rotation

import stepdiv
from stepdiv.core.ops import dispatch, reference

HEADLINE = 151_936
MANY = 8192 if GPU else 2048
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
CHECKED_ROWS = 8

GRID = [
    pytest.param(width, rows, dtype, marks=[pytest.mark.headline] * (width == HEADLINE))
    for width in (32_000, HEADLINE, 262_144)
    for rows in (1, 8, 64, MANY)
    for dtype in DTYPES
]
DECODING = [case for case in GRID if case.values[1] != MANY]


def backends():
    tried = {name: dispatch._try(name, torch.device(DEVICE), torch.Tensor, 0) for name in BACKENDS}
    return [name for name, backend in tried.items() if not isinstance(backend, str)]


def worst_error(result, expected):
    """The largest absolute error of the first rows, over the fields that both have."""
    fields = result if isinstance(result, dict) else {n: getattr(result, n) for n in expected}
    errors = [
        np.abs(values[:CHECKED_ROWS].double().cpu().numpy() - expected[name]).max()
        for name, values in fields.items()
        if name in expected and values is not None
    ]
    return float(max(errors)) if errors else None


def memory_limit(inputs):
    """One streaming read; on a GPU a copy, whose time is halved since it also writes."""
    if GPU:
        copies = [torch.empty_like(each) for each in inputs[0]]
        return lambda i: [to.copy_(each) for to, each in zip(copies, inputs[i], strict=True)]
    words = [[each.view(torch.float32) for each in group] for group in inputs]
    return lambda i: [each.sum() for each in words[i]]


def compare(benchmark, op, inputs, ours, theirs, expected, extra=()):
    """Checks every contender's result, then races them. `inputs` is a list of argument tuples."""
    contenders, errors = {}, {}
    for name, function in (ours | theirs).items():
        arguments = extra if name in theirs else ()
        result = function(*inputs[0], *arguments)
        if result is not None:
            errors[name] = worst_error(result, expected)
        if name in ours and result is not None:
            first = {key: getattr(result, key) for key in expected}
            first = {key: x[:CHECKED_ROWS] for key, x in first.items() if x is not None}
            assert reference.tolerance_used(SimpleNamespace(**first), expected) <= 1
        contenders[name] = Contender(
            lambda i, f=function, more=arguments: f(*inputs[i], *more),
            len(inputs),
            capturable=result is not None,
        )
    limit = memory_limit(inputs)
    limit(0)
    contenders["memory limit"] = Contender(limit, len(inputs))
    logits = inputs[0][0]
    times = race(benchmark, contenders, **{"rounds": 3} if len(logits) > 64 else {})
    times["memory limit"]["us"] /= 2 if GPU else 1
    for name, entry in times.items():
        entry["gb_per_s"] = sum(each.nbytes for each in inputs[0]) / entry["us"] / 1e3
        entry["error"] = errors.get(name)
    rows, width = logits.shape
    dtype = next(name for name, value in DTYPES.items() if value == logits.dtype)
    benchmark.extra_info.update(op=op, width=width, rows=rows, dtype=dtype, contenders=times)


@pytest.mark.parametrize(("width", "rows", "dtype"), GRID)
def test_token_stats(benchmark, width, rows, dtype):
    inputs = [(logits,) for logits in rotation(rows, width, DTYPES[dtype])]
    ours = {}
    for name in backends():
        ours[f"stepdiv {name}"] = lambda x, b=name: stepdiv.token_stats(x, backend=b)
        ours[f"stepdiv {name}, top 20"] = lambda x, b=name: stepdiv.token_stats(
            x, confidence_k=20, backend=b
        )
    expected = reference.token_stats(inputs[0][0][:CHECKED_ROWS], confidence_k=20)
    compare(benchmark, "token_stats", inputs, ours, peers.for_stats(inputs[0][0]), expected)


@pytest.mark.parametrize(("width", "rows", "dtype"), GRID)
def test_divergences(benchmark, width, rows, dtype):
    # Eager PyTorch holds some ten float32 copies of the logits here, so it gets fewer rows.
    rows = rows // 4 if rows == MANY else rows
    logits = rotation(rows, width, DTYPES[dtype])
    inputs = [(p, p.roll(1, -1) * 0.25 + p * 0.75) for p in logits[: len(logits) // 2 + 1]]
    ours = {
        f"stepdiv {name}": lambda p, q, b=name: stepdiv.divergences(p, q, backend=b)
        for name in backends()
    }
    expected = reference.divergences(*(side[:CHECKED_ROWS] for side in inputs[0]))
    compare(benchmark, "divergences", inputs, ours, peers.for_divergences(logits[0]), expected)


@pytest.mark.parametrize(("width", "rows", "dtype"), DECODING)
def test_tracker_update(benchmark, width, rows, dtype):
    """Tokens inside a step, as the peers have no steps. test_generation.py includes everything."""
    inputs = [(logits,) for logits in rotation(rows, width, DTYPES[dtype])]
    tokenizer = tokenizer_of(width)
    tokens = torch.full((rows,), tokenizer.encode("a")[0], device=DEVICE)
    trackers = {f"stepdiv {b}": stepdiv.Tracker(tokenizer, backend=b) for b in backends()}
    expected = reference.token_stats(inputs[0][0][:CHECKED_ROWS])
    errors = {}
    for name, tracker in trackers.items():
        tracker.update(inputs[0][0], tokens)
        entropy = torch.tensor([trace.tokens["entropy"][0] for trace in tracker.finish()])
        errors[name] = worst_error({"entropy": entropy}, expected)
        assert errors[name] <= 1e-5
    ours = {name: lambda x, t=tracker: t.update(x, tokens) for name, tracker in trackers.items()}
    sums = torch.zeros(rows, width, device=DEVICE)
    compare(benchmark, "Tracker.update", inputs, ours, peers.plain(peers.update), expected, [sums])
    for name, error in errors.items():
        benchmark.extra_info["contenders"][name]["error"] = error
