from math import inf, nan

import pytest
import torch
from checking import assert_close, check_divergences, check_stats
from gradient_checking import (
    check_divergence_gradients,
    check_pairwise_gradient,
    check_stats_gradient,
)

import stepdiv
from stepdiv.core.ops import dispatch, gradients
from stepdiv.core.ops.layout import MEASURES, SAVED_ROW_WORDS, STATS
from stepdiv.core.ops.rows import as_rows
from stepdiv.core.ops.samples import peaked_logits

# Where entries tie, as they do in 16 bits, the other statistics have more than one right gradient.
SMOOTH = ("logsumexp", "entropy", "varentropy", "self_certainty", "logprob")
HALVES = [torch.bfloat16, torch.float16]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2))


@pytest.mark.parametrize("name", STATS)
def test_each_statistic(on, name):
    check_stats_gradient(on(peaked_logits(1, 300) / 3), on, [name], temperature=0.7)


@pytest.mark.parametrize("name", MEASURES)
def test_each_divergence(on, name):
    p, q = on(peaked_logits(1, 300) / 3), on(peaked_logits(1, 300, seed=1) / 4)
    check_divergence_gradients(p, q, on, [name])


# One entry; a whole block or tile and one entry more; several, aligned.
@pytest.mark.parametrize(
    ("width", "dtype"),
    [(1, torch.float32), (4097, torch.float32), (4097, HALVES[0]), (8208, HALVES[1])],
)
def test_widths_and_dtypes(on, width, dtype):
    p, q = on(peaked_logits(1, width), dtype), on(peaked_logits(1, width, seed=1))
    check_stats_gradient(p, on, SMOOTH if dtype in HALVES else STATS, on([width - 1]))
    check_divergence_gradients(p, q, on, MEASURES)
    if on.backend == "cpu":  # it takes one pass unless entropy_diff is used
        check_divergence_gradients(p, q, on, MEASURES[:-1])
        check_divergence_gradients(p, q, on, ["reverse_kl"])


def test_programs_that_take_several_tiles(on, monkeypatch):
    monkeypatch.setattr("stepdiv.core.ops.slicing.MOST_SLICES", 2)
    p, q = on(peaked_logits(1, 9000)), on(peaked_logits(1, 9000, seed=1))
    check_stats_gradient(p, on, STATS)
    check_divergence_gradients(p, q, on, MEASURES)


@pytest.mark.parametrize("temperature", [1e-6, 0.05, 1e4])
def test_temperature(on, temperature):
    check_stats_gradient(on(peaked_logits(1, 500)), on, STATS, temperature=temperature)


def test_rows_that_strain_float32(on):
    x = noise(500 if on.interpreted else 151_936)
    rows = [x, x * 30, x + 3e4, x * 1e35, (0 * x).index_fill(0, torch.tensor(3), 11)]
    check_stats_gradient(on(torch.stack(rows)), on, SMOOTH)


def test_far_pairs(on):
    x = noise(500 if on.interpreted else 50_000)
    p, q = peaked_logits(len(x)), peaked_logits(len(x), seed=1)
    pairs = [(p * 10, q * 10), (p, q - 500 * (p > 12)), (p + 3e4, x), (x * 1e30, 0 * x)]
    p, q = (on(torch.stack(side)) for side in zip(*pairs, strict=True))
    check_divergence_gradients(p, q, on, ["kl", "js", "hellinger", "cosine"], (True, False))
    if on.backend == "cpu":  # it has a shorter loop for the KLs alone
        check_divergence_gradients(p[:3], q[:3], on, ["kl"])


def test_hellinger_just_above_a_hundredth(on):
    rows, width = (2, 500) if on.interpreted else (24, 20_000)
    p, step = peaked_logits(rows, width), noise(rows, width)
    for _ in range(3):
        step *= 0.0105 / stepdiv.divergences(p, p + step).hellinger[:, None]
    check_divergence_gradients(on(p), on(p + step), on, ["hellinger"])


def test_the_tail_keeps_its_digits(on):
    """The tolerance alone would pass a gradient of 0 for nearly every entry."""
    p, q = (on(peaked_logits(600, seed=seed)).requires_grad_() for seed in (0, 1))
    log_p, log_q = p.double().log_softmax(0), q.double().log_softmax(0)
    log_m = ((log_p.exp() + log_q.exp()) / 2).log()
    js = (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum() / 2
    own = stepdiv.divergences(p, q, backend=on.backend).js + stepdiv.entropy(q, backend=on.backend)
    wanted = torch.autograd.grad(js - (log_q.exp() * log_q).sum(), [p, q])
    for got, want in zip(torch.autograd.grad(own, [p, q]), wanted, strict=True):
        assert (got / want - 1).abs().quantile(0.9) < 1e-4


def test_masked_entries_and_tokens_with_no_gradient(on):
    logits = peaked_logits(3, 300) / 3
    logits[0, ::3], logits[1, 100:], logits[2, 2:] = -inf, -65504, torch.finfo().min
    tokens = on([3, -100, 1])
    check_stats_gradient(on(logits), on, STATS, tokens, temperature=2.0)
    assert not check_stats_gradient(on(logits[:2]), on, ["logprob"], tokens[:2]).any()


def test_masked_pairs(on):
    p, q = peaked_logits(3, 300) / 3, peaked_logits(3, 300, seed=1) / 3
    p[0, ::2] = q[0, ::2] = -inf
    q[1, 200:] = -65504
    p[2, :150] = q[2, 150:] = -inf
    check_divergence_gradients(on(p[:1]), on(q[:1]), on, MEASURES)
    check_divergence_gradients(on(p[:2]), on(q[:2]), on, MEASURES[1:])
    check_divergence_gradients(on(p), on(q), on, MEASURES[2:])
    if on.backend == "cpu":
        check_divergence_gradients(p, q, on, MEASURES[2:-1])


def test_zero_where_hellinger_is_zero(on):
    p, q = on([0.0, 1, 2]).requires_grad_(), on([0.0, 1, 2]).requires_grad_()
    d = stepdiv.divergences(p, q, backend=on.backend)
    assert not torch.cat(torch.autograd.grad(d.hellinger, [p, q])).any()


@pytest.mark.parametrize("name", ["kl", "reverse_kl"])
@pytest.mark.parametrize("alone", [False, True])
def test_an_infinite_kl_has_its_limit_on_one_side_and_nan_on_the_other(on, name, alone):
    whole, cut = on([0.0, 1, 2, -inf]).requires_grad_(), on([0.0, 3, -inf, -inf]).requires_grad_()
    pair = (whole, cut) if name == "kl" else (cut, whole)
    d = stepdiv.divergences(*pair, measures=[name] if alone else None, backend=on.backend)
    by_whole, by_cut = torch.autograd.grad(getattr(d, name), [whole, cut])
    assert_close(by_whole, [nan, nan, nan, 0])
    assert_close(by_cut, [0.047426 - 0.090031, 0.952574 - 0.244728, 0, 0])


def test_a_broken_row_is_nan_if_it_is_used_and_zero_if_not(on):
    good = peaked_logits(4, 50) / 3
    broken = good.clone()
    broken[1, 7], broken[1, 9], broken[2, 7], broken[2, 8] = nan, -inf, inf, nan

    def gradient(logits):
        p, q = on(logits.clone()).requires_grad_(), on(good.roll(1, 0)).requires_grad_()
        stats = stepdiv.token_stats(p, [0] * len(p), confidence_k=2, backend=on.backend)
        d = stepdiv.divergences(p, q, backend=on.backend)
        sums = [sum(getattr(stats, name) for name in STATS), sum(getattr(d, n) for n in MEASURES)]
        weights = on([1.0, 1, 0, 0])
        return torch.stack(
            [
                *torch.autograd.grad(sums[0], p, weights),
                *torch.autograd.grad(sums[1], [p, q], weights),
            ]
        )

    broken[3] = -inf
    got = gradient(broken)
    assert torch.equal(got[:, 0], gradient(good)[:, 0])
    assert got[:, 1].isnan().sum(1).tolist() == [49, 49, 50]
    assert not got[:, 2:].any()


def test_kernels_guard_the_token_ids_that_a_gpu_cannot_check(on):
    logits, tokens = on(torch.zeros(3, 4)), on([2**40, -3, 3])
    backend, saved = dispatch.choose(on.backend, logits), on(torch.zeros(3, SAVED_ROW_WORDS))
    backend.token_stats(as_rows(logits), tokens, 1.0, 0, saved)
    upstream = [on([1.0, 0, 1]) if name == "logprob" else None for name in STATS]
    got = gradients.of_stats(backend, logits, tokens, 1.0, 0, saved, upstream)
    assert got[0].isnan().all()
    assert got[1:].tolist() == [[0] * 4, [-0.25, -0.25, -0.25, 0.75]]


VIEWS = {
    "all-but-last": lambda x: x[:, :-1],
    "transposed": lambda x: x[:, :2].transpose(0, 1),
    "column-major": lambda x: x[0, :, :2].T,
    "expanded": lambda x: x[0, 0].expand(2, 40),
    "one-row": lambda x: x[1, 1, ::2],
    "no-rows": lambda x: x[:, :0],
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(on, view):
    p = VIEWS[view](on(peaked_logits(2, 3, 40) / 3))
    check_stats_gradient(p, on, STATS)
    check_divergence_gradients(on(noise(*p.shape)), p, on, MEASURES, (view == "column-major", True))


def test_pairwise(on):
    logits = peaked_logits(*((2, 50) if on.interpreted else (2, 3, 50))) / 3
    logits[..., 0, 3] = -inf
    check_pairwise_gradient(on(logits), on, MEASURES[2:])
    logits[..., 3] = -inf
    check_pairwise_gradient(on(logits), on, MEASURES)


@pytest.mark.parametrize("dtype", HALVES)
def test_halves_are_rounded_as_torch_rounds_them(on, dtype):
    if on.interpreted and on.backend == "triton":
        pytest.skip("Triton's interpreter has its own rounding")
    logits = on(torch.linspace(-25, 0, 3001).repeat(4, 1), dtype).requires_grad_()
    weights, wide = on([1, -3e4, 1e8, nan]), logits.float()
    got, want = (
        torch.autograd.grad(stepdiv.token_stats(x, backend=on.backend).logsumexp, logits, weights)[
            0
        ]
        for x in (logits, wide)
    )
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("on", ["torch"], indirect=True)
def test_rows_in_several_chunks(on, monkeypatch):
    monkeypatch.setattr("stepdiv.core.ops.backend_torch._ENTRIES_AT_ONCE", 80)
    p, q = (on(peaked_logits(3, 3, 40, seed=seed) / 3).transpose(0, 1) for seed in (0, 1))
    check_stats(p, on), check_divergences(p, q, on)
    check_stats_gradient(p, on, STATS), check_divergence_gradients(p, q, on, MEASURES)
