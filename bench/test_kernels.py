"""The kernels beside their peers and beside the memory limit."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import peers
import pytest
import torch
from made_up import tokenizer_of
from racing import BACKENDS, Contender, rotation, rounds_for
from sizes import (
    CHECKED_ROWS,
    DECODING_ROWS,
    DEVICE,
    DTYPES,
    GPU,
    HEADLINE,
    TINY,
    TRAINING_ROWS,
    WIDTHS,
)

import stepdiv
from stepdiv.core.ops import reference

STEP, STEPS = 20, 2 if TINY else 10


def grid(*more_rows, dtypes=DTYPES):
    cases = [
        (width, rows, dtype)
        for width in WIDTHS
        for rows in (*DECODING_ROWS, *more_rows)
        for dtype in dtypes
    ]
    headline, large = [pytest.mark.headline], [pytest.mark.large]
    marked = [
        pytest.param(*case, marks=headline * (case[0] == HEADLINE) + large * (case[1] in more_rows))
        for case in cases
    ]
    return pytest.mark.parametrize(("width", "rows", "dtype"), marked)


def worst_error(fields, expected):
    """The largest absolute error of the first rows, over the fields that both have."""
    errors = [
        np.abs(values[:CHECKED_ROWS].double().cpu().numpy() - expected[name]).max()
        for name, values in fields.items()
        if name in expected
    ]
    return float(max(errors)) if errors else None


def checked_error(fields, expected):
    first = {name: x[:CHECKED_ROWS] for name, x in fields.items() if x is not None}
    assert reference.tolerance_used(SimpleNamespace(**first), expected) <= 1
    return worst_error(first, expected)


def enter_ours(op, inputs, expected, **options):
    result = op(*inputs[0], **options)
    error = checked_error({name: getattr(result, name) for name in expected}, expected)
    return Contender(lambda i: op(*inputs[i], **options), len(inputs), error=error)


def enter_peer(name, make, inputs, expected, extra):
    peer = make()
    error = worst_error(peer(*inputs[0], *extra), expected)
    capturable = name != "Liger"  # some of its losses wait for the device
    return Contender(lambda i: peer(*inputs[i], *extra), len(inputs), capturable, error=error)


def enter_limit(inputs):
    """One streaming read; on a GPU a copy, which counts as two since it also writes."""
    if GPU:
        copies = [torch.empty_like(each) for each in inputs[0]]

        def move(i):
            return [to.copy_(each) for to, each in zip(copies, inputs[i], strict=True)]
    else:
        words = [[each.view(torch.float32) for each in group] for group in inputs]

        def move(i):
            return [each.sum() for each in words[i]]

    move(0)
    return Contender(move, len(inputs), updates=2 if GPU else 1)


def compare(race, op, dtype, inputs, ours, makers, expected, extra=()):
    """`inputs` is a list of argument tuples, and the peers also get `extra`."""
    theirs = {
        name: partial(enter_peer, name, make, inputs, expected, extra)
        for name, make in makers.items()
    }
    rows, width = inputs[0][0].shape
    case = {"op": op, "width": width, "rows": rows, "dtype": dtype}
    ours = ours | {"memory limit": partial(enter_limit, inputs)}
    race(ours, theirs, rounds_for(rows), **case, bytes=sum(each.nbytes for each in inputs[0]))


@grid(TRAINING_ROWS)
def test_token_stats(race, width, rows, dtype):
    inputs = [(logits,) for logits in rotation(rows, width, DTYPES[dtype])]
    expected = reference.token_stats(inputs[0][0][:CHECKED_ROWS], confidence_k=20)
    enter = partial(enter_ours, stepdiv.token_stats, inputs, expected)
    ours = {}
    for backend in BACKENDS:
        ours[f"stepdiv {backend}"] = partial(enter, backend=backend)
        ours[f"stepdiv {backend}, top 20"] = partial(enter, confidence_k=20, backend=backend)
    compare(race, "token_stats", dtype, inputs, ours, peers.for_stats(rows), expected)


def first_entropies(traces):
    return {"entropy": torch.tensor([trace.tokens["entropy"][0] for trace in traces])}


def enter_inside_a_step(tracker, inputs, expected):
    tokens = torch.zeros(len(inputs[0][0]), dtype=torch.int64, device=DEVICE)
    tracker.update(inputs[0][0], tokens)
    error = checked_error(first_entropies(tracker.finish()), expected)
    tracker.update(inputs[0][0], tokens)
    return Contender(lambda i: tracker.update(*inputs[i], tokens), len(inputs), False, error=error)


@grid()
def test_tracker_update(race, width, rows, dtype):
    """Inside one step, with each token given beside its logits."""
    inputs = [(logits,) for logits in rotation(rows, width, DTYPES[dtype])]
    expected = reference.token_stats(inputs[0][0][:CHECKED_ROWS])

    def enter(backend):
        tracker = stepdiv.Tracker(tokenizer_of(width), backend=backend)
        return enter_inside_a_step(tracker, inputs, expected)

    ours = {f"stepdiv {backend}": partial(enter, backend) for backend in BACKENDS}
    sums, makers = torch.zeros(rows, width, device=DEVICE), peers.plain(peers.update)
    compare(race, "Tracker.update", dtype, inputs, ours, makers, expected, [sums])


@grid(dtypes=["fp32"])
def test_as_hosts_feed_it(race, width, rows, dtype):
    """
    Whole sequences, `finish` included. Each token comes a call after its logits, and the rows end
    their lines at different tokens. The times are for one token of every row.
    """
    length, inputs = STEP * STEPS, rotation(rows, width, DTYPES[dtype])
    inputs = [logits.roll(i, -1) for i, logits in enumerate(inputs)]  # so that the steps differ
    ends_line = (torch.arange(length)[:, None] + 7 * torch.arange(rows)) % STEP == STEP - 1
    tokens, opens = list(torch.where(ends_line, 24, 0).to(DEVICE)), ends_line.roll(1, 0)
    opens[0] = True
    expected = reference.token_stats(inputs[0][:CHECKED_ROWS])

    def sequence(start):
        return [inputs[(start * length + t) % len(inputs)] for t in range(length)]

    first_row = torch.stack([logits[0] for logits in sequence(0)]).double().softmax(-1).cpu()
    steps = first_row.view(STEPS, STEP, width).mean(1).log()
    js = reference.divergences(steps[:-1], steps[1:])["js"]

    def enter_tracker(backend):
        tracker = stepdiv.Tracker(tokenizer_of(width), backend=backend)

        def track(start):
            for t, logits in enumerate(sequence(start)):
                tracker.observe(logits, previous_tokens=tokens[t - 1] if t else None)
            tracker.commit(tokens[-1])
            return tracker.finish()

        traces = track(0)
        assert all(trace.n_tokens == length and trace.n_steps >= STEPS for trace in traces)
        assert traces[0].csd["js"] == pytest.approx(js, abs=1e-5)
        error = checked_error(first_entropies(traces), expected)
        return Contender(track, len(inputs), capturable=False, updates=length, error=error)

    def enter_compiled():
        tracker = peers.CompiledTracker()

        def track(start):
            return tracker(sequence(start), tokens, opens)

        statistics, csd, _ = track(0)
        assert [pair["js"].item() for pair in csd[0]] == pytest.approx(js, abs=1e-3)
        error = worst_error({"entropy": statistics[0]["entropy"]}, expected)
        return Contender(track, len(inputs), capturable=False, updates=length, error=error)

    alone = [(logits,) for logits in inputs]
    ours = {f"stepdiv {backend}": partial(enter_tracker, backend) for backend in BACKENDS}
    ours["token_stats"] = partial(enter_ours, stepdiv.token_stats, alone, expected)
    ours["memory limit"] = partial(enter_limit, alone)
    case = {"op": "as hosts feed it", "width": width, "rows": rows, "dtype": dtype}
    race(ours, {"torch.compile": enter_compiled}, 5, **case, bytes=inputs[0].nbytes)


# Eager PyTorch holds some ten float32 copies of the logits here, so there are fewer rows.
@grid(TRAINING_ROWS // 4)
@pytest.mark.parametrize("measures", [None, ("kl",)], ids=["all", "kl"])
def test_divergences(race, width, rows, dtype, measures):
    logits = rotation(rows, width, DTYPES[dtype])
    inputs = [(p, p.roll(1, -1) * 0.25 + p * 0.75) for p in logits[: len(logits) // 2 + 1]]
    expected = reference.divergences(*(side[:CHECKED_ROWS] for side in inputs[0]))
    enter = partial(enter_ours, stepdiv.divergences, inputs, expected, measures=measures)
    ours = {f"stepdiv {backend}": partial(enter, backend=backend) for backend in BACKENDS}
    op, makers = ("kl", peers.for_kl()) if measures else ("divergences", peers.for_divergences())
    compare(race, op, dtype, inputs, ours, makers, expected)


@pytest.mark.headline
def test_tiny_row(race):
    """The kernels have next to nothing to do, so this is the time in Python and in launches."""
    width = 64
    x, y = torch.linspace(0, 9, 2 * width, device=DEVICE).square().sin().view(2, 1, width)
    tokens = torch.zeros(1, dtype=torch.int64, device=DEVICE)

    def enter(op, backend):
        tracker = stepdiv.Tracker(tokenizer_of(width), backend=backend)
        call = {
            "token_stats": lambda _: stepdiv.token_stats(x, backend=backend),
            "divergences": lambda _: stepdiv.divergences(x, y, backend=backend),
            "update": lambda _: tracker.update(x, tokens),
        }[op]
        call(0), call(0)
        return Contender(call, 1, capturable=op != "update")

    ops = ("token_stats", "divergences", "update")
    ours = {f"{op}, {b}": partial(enter, op, b) for op in ops for b in (*BACKENDS, "auto")}
    race(ours, {}, rounds=25, op="tiny row", width=width)
