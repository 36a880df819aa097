"""The options that trainers use: measures, beta, masks, temperatures by row, and `logprobs`."""

from math import inf, nan

import pytest
import torch
from checking import assert_close, check_divergences
from gradient_checking import check_divergence_gradients

import stepdiv
from stepdiv.core.ops import checks, dispatch, reference
from stepdiv.core.ops.layout import MEASURES, STATS, PairOptions
from stepdiv.core.ops.rows import as_rows
from stepdiv.core.ops.samples import peaked_logits


def pair(*shape):
    return peaked_logits(*shape) / 3, peaked_logits(*shape, seed=1) / 4


@pytest.mark.parametrize("measures", [*([name] for name in MEASURES), ["reverse_kl", "kl"]])
def test_only_the_measures_asked_for(on, measures):
    p, q = map(on, pair(1, 4500))
    check_divergences(p, q, on, measures, temperature=0.7)
    check_divergence_gradients(p, q, on, measures, measures=measures, temperature=0.7)


@pytest.mark.parametrize("measures", [["kl"], ["reverse_kl"], ["js"], ["entropy_diff"]])
def test_one_measure_of_masked_and_broken_rows(on, measures):
    p, q = pair(6, 300)
    p[0, ::2] = q[0, ::2] = -inf
    p[1, :150] = q[2, 150:] = -65504
    p[3, 7], q[4, 0], q[5] = nan, inf, -inf
    check_divergences(on(p), on(q), on, measures, beta=0.3)


@pytest.mark.parametrize("beta", [1e-4, 0.1, 0.9])
def test_beta(on, beta):
    p, q = pair(4, 300)
    p[1], q[1] = p[1] * 60, q[1] * 60
    p[2, :100] = q[2, 200:] = -inf
    q[3] = p[3] + q[3] / 100
    check_divergences(on(p), on(q), on, beta=beta)
    check_divergence_gradients(on(p), on(q), on, ["js"], measures=["js"], beta=beta)
    assert stepdiv.divergences(on(p), on(p), beta=beta, backend=on.backend).js.tolist() == [0] * 4


@pytest.mark.parametrize("temperature", [1e-3, 3, 1e4])
def test_divergences_at_a_temperature(on, temperature):
    p, q = pair(2, 300)
    p[1, ::3] = q[1, ::3] = -65504
    check_divergences(on(p), on(q), on, temperature=temperature)
    if temperature >= 1:  # the gradient's tolerance is for upstream / temperature of up to 1
        names = ["kl", "reverse_kl", "js", "cosine", "entropy_diff"]
        check_divergence_gradients(on(p), on(q), on, names, temperature=temperature)


def everything(p, q, tokens, on, **options):
    """Each op's results and gradients, as [rows, ...] tensors."""
    p, q, options["backend"] = p.clone().requires_grad_(), q.clone().requires_grad_(), on.backend
    stats = stepdiv.token_stats(p, tokens, confidence_k=3, **options)
    measures = stepdiv.divergences(p, q, **options)
    results = [
        torch.stack([getattr(stats, name) for name in STATS], -1),
        stepdiv.logprobs(p, tokens[..., None], **options),
        torch.stack([getattr(measures, name) for name in MEASURES], -1),
    ]
    slopes = [torch.autograd.grad(x.sum(), p, retain_graph=True)[0] for x in results]
    return [x.detach() for x in (*results, *slopes, torch.autograd.grad(results[2].sum(), q)[0])]


def test_a_temperature_for_each_row(on):
    (p, q), tokens, temperatures = map(on, pair(2, 300)), on([4, 9]), [0.5, 4.0]
    together = everything(p, q, tokens, on, temperature=on(temperatures))
    for row, temperature in enumerate(temperatures):
        alone = everything(p[row], q[row], tokens[row], on, temperature=temperature)
        for got, want in zip(together, alone, strict=True):
            assert_close(got[row], want.cpu())


def test_a_masked_row_is_zero_whatever_it_holds(on):
    (p, q), tokens = map(on, pair(3, 300)), on([4, 10**6, -7])
    p[1], q[1, 5], p[2] = nan, inf, -inf
    options = {"mask": on([1, 0, 0]), "temperature": on([2, 0, nan])}
    alone = everything(p[0], q[0], tokens[0], on, temperature=2)
    for got, want in zip(everything(p, q, tokens, on, **options), alone, strict=True):
        assert_close(got[0], want.cpu())
        assert not got[1:].any()
    assert_close(stepdiv.entropy(p, mask=options["mask"], backend=on.backend)[1:], [0, 0])


def test_a_temperature_that_a_gpu_cannot_check_breaks_its_row(on):
    logits, scale = on(torch.zeros(2, 4)), on([nan, 1])
    backend, rows = dispatch.choose(on.backend, logits), as_rows(logits)
    assert backend.token_stats(rows, None, scale, 0).isnan().tolist() == [[True, False]] * 8
    measures = backend.divergences(rows, rows, None, PairOptions(scale))
    assert measures.isnan().tolist() == [[True, False]] * 6


def test_a_temperature_is_broadcast_along_axes_of_one():
    logits = peaked_logits(2, 3, 40)
    got = stepdiv.entropy(logits, temperature=torch.tensor([[1], [2]]))
    assert_close(got[1], reference.token_stats(logits[1], temperature=2)["entropy"])
    assert_close(stepdiv.entropy(logits, temperature=torch.tensor(2.0))[1], got[1])


def test_logprobs_of_many_ids(on):
    logits = peaked_logits(2, 2, 4200) + torch.tensor([0, 3e4])[:, None]
    logits[..., 8] = -inf
    ids = torch.tensor([4199, 0, 7, 7, -100, 8]).expand(2, 2, 6)
    leaf, exact = on(logits).requires_grad_(), logits.double().requires_grad_()
    got = stepdiv.logprobs(leaf, on(ids), temperature=0.8, backend=on.backend)
    want = (exact / 0.8).log_softmax(-1).gather(-1, ids.relu()).where(ids >= 0, 0)
    assert_close(got.detach(), want.detach())
    weights = torch.linspace(-1, 1, 24).view(2, 2, 6)
    expected = torch.autograd.grad(want[..., :4], exact, weights[..., :4].double())[0]
    assert_close(torch.autograd.grad(got, leaf, on(weights))[0], expected)


X = torch.zeros(2, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"measures": wrong}, "measures must be one or more") for wrong in ([], ["tv"], "KL")),
        *(({"beta": wrong}, "beta must be") for wrong in (0, 1, nan, "0.5")),
        ({"temperature": torch.tensor([1, 0.0])}, "temperature must be positive.* got 0.0"),
        ({"temperature": torch.ones(3)}, r"shape \[2\].* \[3\]"),
        ({"temperature": torch.ones(2, requires_grad=True)}, "temperature requires a gradient"),
        ({"mask": torch.ones(2)}, "mask must hold booleans"),
        ({"mask": torch.ones(2, 5, dtype=torch.bool)}, r"mask must have shape \[2\]"),
    ],
)
@pytest.mark.parametrize("p", [X, X.clone().requires_grad_()], ids=["plain", "recorded"])
def test_wrong_options(p, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stepdiv.divergences(p, X, **options)


@pytest.mark.parametrize(
    ("ids", "message"),
    [([0, 1], r"pass ids\[\.\.\., None\]"), ([[0], [5]], "id 5"), ([[0.0], [1.0]], "integers")],
)
def test_wrong_ids(ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stepdiv.logprobs(X, ids)


def test_an_upload_never_reads_the_callers_memory_later(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda source, *device, **options: source)
    tokens = torch.tensor([1, 2])
    in_flight = checks.moved(tokens, torch.device("cuda"))
    tokens.zero_()
    assert in_flight.tolist() == [1, 2]
