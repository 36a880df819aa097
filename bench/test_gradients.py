"""Forward plus backward, beside the plain formulas. Only the first logits get a gradient."""

from functools import partial

import peers
import pytest
import torch
from racing import BACKENDS, Contender, rotation, rounds_for
from sizes import CHECKED_ROWS, DECODING_ROWS, DTYPES, HEADLINE, TRAINING_ROWS

import stepdiv


def our_stats(logits, tokens, backend):
    stats = stepdiv.token_stats(logits, tokens, backend=backend)
    return stats.logsumexp + stats.entropy + stats.self_certainty + stats.logprob


def our_divergences(student, teacher, backend):
    measures = stepdiv.divergences(teacher, student, backend=backend)
    return measures.kl + measures.reverse_kl + measures.js + measures.hellinger


def our_kl(student, teacher, backend):
    return stepdiv.divergences(teacher, student, measures=("kl",), backend=backend).kl


LOSSES = {
    "token_stats": (our_stats, peers.stats_loss),
    "divergences": (our_divergences, peers.divergences_loss),
    "kl": (our_kl, peers.kl_loss),
}


def gradient(loss, logits, other):
    leaf = logits.detach().requires_grad_()
    return torch.autograd.grad(loss(leaf, other).sum(), leaf)[0]


def inputs_for(loss, rows, dtype):
    logits = rotation(rows, HEADLINE, dtype)
    if loss == "token_stats":
        return [(x, x.argmin(-1)) for x in logits]
    return [(x, x.roll(1, -1) * 0.25 + x * 0.75) for x in logits[: len(logits) // 2 + 1]]


@pytest.mark.headline
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    "rows", [*DECODING_ROWS, pytest.param(TRAINING_ROWS // 8, marks=pytest.mark.large)]
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_forward_and_backward(race, loss, rows, dtype):
    inputs, (own, formula) = inputs_for(loss, rows, DTYPES[dtype]), LOSSES[loss]
    first = [each[:CHECKED_ROWS] for each in inputs[0]]
    expected = gradient(formula, *(x.double() if x.is_floating_point() else x for x in first))
    rounding = 0 if dtype == "fp32" else torch.finfo(DTYPES[dtype]).eps / 2

    def enter(make, checked):
        function = make()
        found = gradient(function, *inputs[0])[:CHECKED_ROWS].double()
        if checked:
            torch.testing.assert_close(found, expected, rtol=1e-5 + rounding, atol=1e-5)
        error = (found - expected).abs().max().item()
        return Contender(lambda i: gradient(function, *inputs[i]), len(inputs), error=error)

    ours = {f"stepdiv {b}": lambda b=b: partial(own, backend=b) for b in BACKENDS}
    race(
        {name: partial(enter, make, checked=True) for name, make in ours.items()},
        {name: partial(enter, make, checked=False) for name, make in peers.plain(formula).items()},
        rounds_for(rows),
        op=f"{loss} and backward",
        width=HEADLINE,
        rows=rows,
        dtype=dtype,
        # The logits are read by both passes, and the gradient is written once.
        bytes=2 * sum(each.nbytes for each in inputs[0]) + inputs[0][0].nbytes,
    )
