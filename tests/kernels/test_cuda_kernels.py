"""Inputs aimed at how the CUDA kernels work. Every backend's common cases are in core/ops."""

from math import inf

import pytest
import torch
from checking import assert_close, check_divergences, check_stats
from gradient_checking import check_divergence_gradients

import stepdiv
from stepdiv.core.ops import MEASURES, peaked_logits, reference

pytestmark = pytest.mark.parametrize("on", ["cuda"], indirect=True)


@pytest.mark.parametrize("slices", [1, 3])
@pytest.mark.parametrize("k", [20, 256])
def test_top_k_of_rows_whose_largest_lie_in_few_threads(on, monkeypatch, slices, k):
    monkeypatch.setattr("stepdiv.core.ops.slicing.MOST_SLICES", slices)
    x, columns = peaked_logits(9000), torch.arange(9000)
    rows = [x.sort().values, -x.sort().values, 0 * x, x + 40 * (columns % 2048 < 8)]
    rows += [x.masked_fill(columns % 2048 > 2, -inf), x.round().clamp(max=3)]
    logits = on(torch.stack(rows))
    first, second = (check_stats(logits, on, k=k).top_k_confidence for _ in range(2))
    assert torch.equal(first, second)


def test_the_largest_k_of_a_wide_row(on):
    check_stats(on(peaked_logits(1, 70_000)), on, k=256)


@pytest.mark.parametrize("slices", [1, 3])
def test_more_ids_than_threads_with_repeats_and_in_the_same_columns(on, monkeypatch, slices):
    monkeypatch.setattr("stepdiv.core.ops.slicing.MOST_SLICES", slices)
    random, logits = torch.Generator().manual_seed(0), peaked_logits(9000)
    ids = torch.randint(3, (600,), generator=random) * 4096
    ids += torch.randint(150, (600,), generator=random)
    weights = torch.randn(600, generator=random).relu() / 20
    leaf, exact = on(logits.clone()).requires_grad_(), logits.double().requires_grad_()
    found = stepdiv.logprobs(leaf, on(ids), backend=on.backend)
    got, again = (torch.autograd.grad(found, leaf, on(weights), True)[0] for _ in range(2))
    assert_close(got, torch.autograd.grad(exact.log_softmax(0)[ids], exact, weights.double())[0])
    assert torch.equal(got, again)


@pytest.mark.parametrize("measures", [None, ["kl"], ["reverse_kl"], ["js"]])
@pytest.mark.parametrize("beta", [1e-9, 0.3, 0.5, 0.999])
def test_a_row_against_itself(on, measures, beta):
    row = on(peaked_logits(4500) + 100 * (beta == 0.3), torch.bfloat16)
    options = {"measures": measures, "beta": beta, "temperature": 0.7, "backend": on.backend}
    found = stepdiv.divergences(row, row.float(), **options)
    assert not any(getattr(found, name) for name in measures or MEASURES if name != "cosine")


@pytest.mark.parametrize("measures", [["kl"], ["reverse_kl"]])
def test_kl_in_one_pass_over_rows_that_strain_float32(on, measures):
    noise = torch.randn(9000, generator=torch.Generator().manual_seed(2))
    p, flat = peaked_logits(9000), torch.zeros(9000)
    spike, forced = (flat.index_fill(0, torch.tensor(9), height) for height in (9, 1e38))
    pairs = [(p + 3e4, p + 1e-3 * noise), (spike, flat), (spike, spike + 1), (forced, noise)]
    p, q = (on(torch.stack(side)) for side in zip(*pairs, strict=True))
    check_divergences(p, q, on, measures)
    check_divergence_gradients(p[:3], q[:3], on, measures, measures=measures)


def test_close_rows_keep_the_digits_of_js_at_any_beta(on):
    p = peaked_logits(3000) / 3
    q = p + 1e-4 * peaked_logits(3000, seed=1)
    found = stepdiv.divergences(on(p), on(q), beta=0.1, backend=on.backend)
    assert found.js.item() == pytest.approx(reference.divergences(p, q, beta=0.1)["js"], rel=1e-2)
