from math import inf, log, nan

import pytest
import torch
from checking import assert_close, assert_fields, check_divergences

import stepdiv
from stepdiv.core.ops import reference
from stepdiv.core.ops.samples import peaked_logits


@pytest.mark.parametrize("width", [1, 7, 4096, 4097, 13001])
@pytest.mark.parametrize(
    "dtypes", [(torch.float32, torch.float32), (torch.bfloat16, torch.float16)], ids=["32", "16"]
)
def test_matches_float64(on, width, dtypes):
    p, q = (on(peaked_logits(2, width, seed=seed), dtypes[seed]) for seed in (0, 1))
    check_divergences(p, q, on)


def test_the_widest_vocabulary(on):
    p = peaked_logits(1, 262_144)
    check_divergences(on(p), on(p + 0.1 * peaked_logits(1, 262_144, seed=1)), on)


def test_near_far_and_flat_rows(on):
    width = 9000 if on.interpreted else 151_936
    p, noise = peaked_logits(width), torch.randn(width, generator=torch.Generator().manual_seed(2))
    flat, spike = torch.zeros(width), torch.zeros(width).index_fill(0, torch.tensor(9), 7)
    pairs = [(p, p + size * noise) for size in (1e-4, 1e-2, 1, 100)]
    pairs += [(p, p + 1000), (noise, flat), (flat, spike), (p * 20, noise), (noise * 1e30, p)]
    check_divergences(*(on(torch.stack(side)) for side in zip(*pairs, strict=True)), on)


def test_masked_and_broken_rows(on):
    p, q = peaked_logits(8, 9000), peaked_logits(8, 9000, seed=1)
    p[0, ::2] = q[0, ::2] = -inf
    p[1, :5000] = -65504
    p[2, 8999], q[2, 8999] = -60000, -inf  # p underflows there, and KL is infinite all the same
    p[3, :4500] = q[3, 4500:] = -inf
    p[4, 8000], q[5, 0], q[6] = nan, inf, -inf
    result = check_divergences(on(p), on(q), on)
    assert result.js.isnan().tolist() == [False] * 4 + [True] * 3 + [False]


def test_disjoint_peaks(on):
    d = stepdiv.divergences(on([0.0, -200, -200]), on([-200.0, 0, -200]), backend=on.backend)
    assert_close(torch.stack([d.js, d.hellinger, d.kl]), [log(2), 1, 200])
    assert d.js.item() <= log(2)


def test_tiny_divergences_keep_their_digits(on):
    d = stepdiv.divergences(on([0.0, 0]), on([0, 2**-7], torch.bfloat16), backend=on.backend)
    assert d.js.item() == pytest.approx(1.907e-6, rel=1e-3)
    assert d.hellinger.item() == pytest.approx(1.381e-3, rel=1e-3)
    assert d.kl.item() == pytest.approx(7.629e-6, rel=1e-2)


@pytest.mark.parametrize("row", [torch.tensor([0, 0, -inf]), peaked_logits(9000)])
def test_a_row_against_itself_is_exactly_zero(on, row):
    d = stepdiv.divergences(on(row), on(row), backend=on.backend)
    assert [x.item() for x in (d.kl, d.reverse_kl, d.js, d.hellinger, d.entropy_diff)] == [0] * 5


@pytest.mark.parametrize("measure", ["kl", "reverse_kl"])
def test_a_row_against_itself_is_exactly_zero_for_one_kl(on, measure):
    rows = on(peaked_logits(2, 8200) / 3)
    d = stepdiv.divergences(rows, rows, measures=[measure], temperature=0.7, backend=on.backend)
    assert getattr(d, measure).tolist() == [0, 0]


def test_kl_is_infinite_one_way(on):
    d = stepdiv.divergences(on([0.0, 0, 0]), on([0, 0, -inf]), backend=on.backend)
    assert_close(torch.stack([d.kl, d.reverse_kl, d.js]), [inf, 0.405465, 0.132304])


def test_each_side_has_its_own_strides(on):
    p = on(peaked_logits(3, 2, 600)).transpose(0, 1)[..., ::2]
    check_divergences(p, on(peaked_logits(300, seed=1)).expand(2, 3, 300), on)


@pytest.mark.parametrize("shape", [(4, 500), (1, 9), (0, 9), (2, 3, 50)])
def test_pairwise(on, shape):
    logits = on(peaked_logits(*shape))
    logits[..., :1, 3] = -inf
    p, q = torch.broadcast_tensors(logits.unsqueeze(-2), logits.unsqueeze(-3))
    result = stepdiv.pairwise_divergences(logits, backend=on.backend)
    assert_fields(result, reference.divergences(p, q))
