"""Forward plus backward, beside the plain formulas. Only the first logits get a gradient."""

import peers
import pytest
import torch
from racing import GPU, Contender, race, rotation
from test_kernels import CHECKED_ROWS, DTYPES, HEADLINE, backends

import stepdiv

MANY = 1024 if GPU else 256


def our_stats(logits, tokens, backend):
    stats = stepdiv.token_stats(logits, tokens, backend=backend)
    return stats.logsumexp + stats.entropy + stats.self_certainty + stats.logprob


def our_divergences(student, teacher, backend):
    measures = stepdiv.divergences(teacher, student, backend=backend)
    return measures.kl + measures.reverse_kl + measures.js + measures.hellinger


def our_kl(student, teacher, backend):
    return stepdiv.divergences(teacher, student, backend=backend).kl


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
@pytest.mark.parametrize("rows", [1, 8, 64, MANY])
@pytest.mark.parametrize("dtype", DTYPES)
def test_forward_and_backward(benchmark, loss, rows, dtype):
    inputs, (own, formula) = inputs_for(loss, rows, DTYPES[dtype]), LOSSES[loss]
    # The cuda backend has no backward kernels to measure.
    names = [name for name in backends() if name != "cuda"]
    ours = {f"stepdiv {name}": lambda x, y, b=name: own(x, y, b) for name in names}
    first = [each[:CHECKED_ROWS] for each in inputs[0]]
    expected = gradient(formula, *(x.double() if x.is_floating_point() else x for x in first))
    rounding = 0 if dtype == "fp32" else torch.finfo(DTYPES[dtype]).eps / 2
    contenders, errors = {}, {}
    for name, function in (ours | peers.plain(formula)).items():
        found = gradient(function, *inputs[0])[:CHECKED_ROWS].double()
        errors[name] = (found - expected).abs().max().item()
        if name in ours:
            torch.testing.assert_close(found, expected, rtol=1e-5 + rounding, atol=1e-5)
        contenders[name] = Contender(lambda i, f=function: gradient(f, *inputs[i]), len(inputs))
    times = race(benchmark, contenders, **{"rounds": 3} if rows == MANY else {})
    # The logits are read by both passes, and the gradient is written once.
    moved = 2 * sum(each.nbytes for each in inputs[0]) + inputs[0][0].nbytes
    for name, entry in times.items():
        entry.update(gb_per_s=moved / entry["us"] / 1e3, error=errors[name])
    op = f"{loss} and backward"
    benchmark.extra_info.update(op=op, width=HEADLINE, rows=rows, dtype=dtype, contenders=times)
