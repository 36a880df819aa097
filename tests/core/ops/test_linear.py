"""The ops on hidden states, against autograd in float64 on the whole logits."""

from math import nan

import numpy as np
import pytest
import torch
from checking import assert_close
from torch.profiler import profile

import stepdiv
from stepdiv.core.ops import linear

V = 70


@pytest.fixture(autouse=True)
def chunks_of_four(monkeypatch):
    monkeypatch.setattr(linear, "_FEWEST_IN_CHUNK", 4)


def head(size=8, seed=0, leading=(2, 3), width=V):
    random = torch.Generator().manual_seed(seed)
    shapes = (*leading, size), (width, size), (width,)
    return [torch.randn(shape, generator=random) * 0.7 for shape in shapes]


def leaves(tensors, convert):
    return [convert(x).detach().requires_grad_() for x in tensors]


def log_softmax(hidden, weight, bias, scale=1.0, softcap=None, temperature=1.0):
    logits = (hidden @ weight.T + bias) * scale
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    return (logits / temperature).log_softmax(-1)


def assert_same_loss(got, inputs, want, exact):
    assert_close(got.detach(), want.detach())
    weights = torch.linspace(-1, 1, got.numel()).view(got.shape)
    found = torch.autograd.grad(got, inputs, weights.to(got.device))
    for own, expected in zip(
        found, torch.autograd.grad(want, exact, weights.double()), strict=True
    ):
        assert_close(own, expected)


def test_statistics(on):
    own, exact = leaves(head(), on), leaves(head(), torch.Tensor.double)
    tokens, temperature = torch.arange(6).view(2, 3), torch.tensor([[0.8], [1.5]])
    options = {"bias": own[2], "scale": 0.5, "softcap": 3.0, "temperature": on(temperature)}
    stats = stepdiv.linear_token_stats(*own[:2], on(tokens), backend=on.backend, **options)
    log_p = log_softmax(*exact, 0.5, 3.0, temperature[..., None].double())
    want = log_p.gather(-1, tokens[..., None])[..., 0] - (log_p.exp() * log_p).sum(-1)
    assert_same_loss(stats.logprob + stats.entropy, own, want, exact)
    assert stats.top_k_confidence is None


def picked(log_p, ids):
    return log_p.gather(-1, ids.clamp(min=0)).where(ids != -100, 0)


# Repeated ids, padding, a row of padding alone, and the first and last entries.
IDS = torch.tensor(
    [[[3, 3, 3], [0, V - 1, -100], [-100] * 3], [[5, 9, 5], [-100, 2, 1], [8, 7, 6]]]
)


@pytest.mark.parametrize("softcap", [None, 3.0])
def test_logprobs(on, softcap):
    own, exact = leaves(head(), on), leaves(head(), torch.Tensor.double)
    temperature = torch.tensor([[0.8], [1.5]])
    options = {"bias": own[2], "scale": 0.5, "softcap": softcap, "temperature": on(temperature)}
    got = stepdiv.linear_logprobs(*own[:2], on(IDS), backend=on.backend, **options)
    log_p = log_softmax(*exact, 0.5, softcap, temperature[..., None].double())
    assert got.dtype == torch.float32
    assert_same_loss(got, own, picked(log_p, IDS), exact)


def test_logprobs_with_masked_entries_and_masked_positions(on):
    given, mask = head(), torch.tensor([[1, 1, 1], [1, 0, 1]]).bool()
    given[2][10:40] = -torch.inf
    own, exact = leaves(given, lambda x: on(x).clone()), leaves(given, torch.Tensor.double)
    own[0].data[1, 1] = nan
    options = {"bias": own[2], "mask": on(mask), "backend": on.backend}
    got = stepdiv.linear_logprobs(*own[:2], on(IDS.where(mask[..., None], 999)), **options)
    assert_same_loss(got, own, picked(log_softmax(*exact), IDS) * mask[..., None], exact)
    ruled_out = stepdiv.linear_logprobs(*own[:2], on(torch.full((2, 3, 1), 10)), **options)
    assert ruled_out[on(mask)].isneginf().all()


@pytest.mark.parametrize(("leading", "k"), [((), 2), ((2, 0), 2), ((5,), 0), ((5,), 2 * V)])
def test_logprobs_of_any_shape(leading, k):
    given, ids = head(leading=leading), (torch.arange(k) % V).expand(*leading, k)
    own, exact = leaves(given, torch.clone), leaves(given, torch.Tensor.double)
    got = stepdiv.linear_logprobs(*own[:2], ids, bias=own[2])
    assert_same_loss(got, own, picked(log_softmax(*exact), ids), exact)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (IDS + (IDS == V - 1), "id 70"),
        (IDS - (IDS == 0).long(), "id -1"),
        (IDS[..., 0], r"leading shape \[2, 3\] and then k"),
        (IDS.float(), "must hold integers"),
    ],
)
def test_wrong_ids(ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stepdiv.linear_logprobs(*head()[:2], ids)


@pytest.mark.parametrize("learning", [slice(0, 6), slice(3, 5), slice(1, 2)])
def test_divergences_between_heads_of_two_sizes(learning):
    own, exact = head() + head(5, seed=1), leaves(head() + head(5, seed=1), torch.Tensor.double)
    own[learning] = leaves(own[learning], torch.clone)
    options = {"p_bias": own[2], "q_bias": own[5], "p_softcap": 4, "q_scale": 2, "beta": 0.2}
    d = stepdiv.linear_divergences(*own[:2], *own[3:5], measures=["kl", "js"], **options)
    log_p, log_q = log_softmax(*exact[:3], softcap=4), log_softmax(*exact[3:], scale=2)
    p, q = log_p.exp(), log_q.exp()
    log_m = (0.2 * p + 0.8 * q).log()
    terms = p * (log_p - log_q) + 0.2 * p * (log_p - log_m) + 0.8 * q * (log_q - log_m)
    assert_same_loss(d.kl + d.js, own[learning], terms.sum(-1), exact[learning])
    assert d.hellinger is None


def test_a_masked_position_may_hold_anything():
    mask = torch.tensor([[1, 1, 0], [0, 1, 1]])
    own, exact = leaves(head(), torch.clone), leaves(head(), torch.Tensor.double)
    own[0].data[mask == 0] = nan
    stats = stepdiv.linear_token_stats(*own[:2], (1 - mask) * 999, bias=own[2], mask=mask)
    assert_same_loss(stats.logprob, own, log_softmax(*exact)[..., 0] * mask, exact)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_weights_gradient_is_summed_in_float32(autocast):
    """In bfloat16, a sum of 300 equal terms would stop growing at 256."""
    dtype = torch.float32 if autocast else torch.bfloat16
    hidden, weight = torch.ones(1200, 1, dtype=dtype), torch.zeros(4, 1, dtype=dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        stats = stepdiv.linear_token_stats(hidden, weight.requires_grad_())
    stats.logsumexp.sum().backward()
    assert (weight.grad.dtype, weight.grad.tolist()) == (dtype, [[300]] * 4)


def test_no_tokens():
    hidden, weight, _ = leaves(head(leading=(2, 0)), torch.clone)
    entropy = stepdiv.linear_token_stats(hidden, weight).entropy
    entropy.sum().backward()
    assert (entropy.shape, weight.grad.abs().max()) == ((2, 0), 0)


def peak_bytes(loss):
    with profile(profile_memory=True) as events:
        loss().sum().backward()
    changes = [e for e in events.profiler.kineto_results.events() if e.name() == "[memory]"]
    return np.cumsum([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).max()


def test_logprobs_hold_a_chunk_of_logits_and_its_gradient():
    hidden, weight, _ = leaves(head(2, 1, (60,), 5000), torch.clone)
    ids, chunk = torch.arange(60 * 5).view(60, 5), 4 * 5000 * 4
    peak = peak_bytes(lambda: stepdiv.linear_logprobs(hidden, weight, ids))
    assert 2 * chunk <= peak - weight.nbytes < 2.2 * chunk


def test_only_a_chunk_of_logits_is_ever_held():
    p, q = head(2, leading=(60,), width=5000), leaves(head(2, 1, (60,), 5000), torch.clone)
    peak = peak_bytes(lambda: stepdiv.linear_divergences(*p[:2], *q[:2], q_softcap=5).js)
    chunk = 4 * 5000 * 4
    assert 3 * chunk <= peak - q[1].nbytes < 3.2 * chunk  # two of logits, and one's gradient


def test_inside_compiled_code():
    def loss(hidden, weight):
        entropy = stepdiv.linear_token_stats(hidden * 2, weight, IDS[..., 0]).entropy
        return entropy.sum() + stepdiv.linear_logprobs(hidden, weight, IDS).sum()

    given = leaves(head()[:2], torch.clone)
    got = torch.autograd.grad(torch.compile(loss, backend="aot_eager")(*given), given)
    torch.testing.assert_close(got, torch.autograd.grad(loss(*given), given))


def test_a_second_derivative_is_refused():
    hidden, weight, _ = leaves(head(), torch.clone)
    entropy = stepdiv.linear_token_stats(hidden, weight).entropy
    (gradient,) = torch.autograd.grad(entropy.sum(), hidden, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        (gradient.square().sum() + hidden.sum()).backward()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(8, V)}, r"weight \[V, H\].* \[2, 3, 8\] and \[8, 70\]"),
        ({"weight": torch.nn.Linear(8, V)}, "weight must be a torch.Tensor, got Linear"),
        ({"weight": torch.zeros(V, 8).bfloat16()}, "same dtype"),
        ({"bias": torch.zeros(8)}, r"bias must have shape \[70\]"),
        ({"weight": torch.zeros(V, 8, device="meta")}, "an offloaded head"),
        ({"softcap": 0}, "softcap must be a positive"),
        ({"scale": None}, "scale must be a positive"),
        ({"tokens": torch.zeros(2, 4).long()}, r"tokens must have shape \[2, 3\]"),
        ({"tokens": torch.full((2, 3), V)}, "id 70"),
    ],
)
def test_wrong_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        stepdiv.linear_token_stats(**dict(zip(["hidden", "weight"], head(), strict=False)) | change)


def test_heads_of_two_vocabularies():
    with pytest.raises(ValueError, match=r"\[2, 3, 70\] and \[2, 3, 64\]"):
        stepdiv.linear_divergences(*head()[:2], *head(width=64)[:2])
