"""Gradients against autograd on the definitions in float64, one row at a time."""

import math

import numpy as np
import torch

import stepdiv
from stepdiv.core.ops.layout import MASKED, PADDING


def _log_softmax(row, temperature=1.0):
    """ln p with 0 at the masked entries, p, and which entries are not masked."""
    live = row > MASKED
    log_p = (row / temperature).masked_fill(~live, -math.inf).log_softmax(0).masked_fill(~live, 0)
    return log_p, log_p.exp() * live, live


def _stats(row, token, temperature, k):
    """What is constant is left out."""
    log_p, p, live = _log_softmax(row, temperature)
    entropy = -(p * log_p).sum()
    top = log_p[live].topk(min(max(k, 2), int(live.sum()))).values
    stats = {
        "logsumexp": (row[live] / temperature).logsumexp(0),
        "entropy": entropy,
        "varentropy": (p * (log_p + entropy) ** 2).sum(),
        "self_certainty": -log_p[live].mean(),
        "max_logprob": top[0],
        "margin": top[0].exp() - top[1:2].exp().sum(),
        "top_k_confidence": -top[:k].mean(),
    }
    return stats | ({"logprob": log_p[token]} if token != PADDING and live[token] else {})


def _measures(x, y, temperature=1.0, beta=0.5):
    (log_p, p, in_p), (log_q, q, in_q) = _log_softmax(x, temperature), _log_softmax(y, temperature)
    log_m = (beta * p + (1 - beta) * q).clamp(min=1e-300).log()
    squares = ((log_p / 2).exp() * in_p - (log_q / 2).exp() * in_q).square().sum()
    measures = {
        "kl": (p * (log_p - log_q)).sum(),
        "reverse_kl": (q * (log_q - log_p)).sum(),
        "js": (beta * p * (log_p - log_m) + (1 - beta) * q * (log_q - log_m)).sum(),
        "hellinger": (squares / 2).sqrt(),
        "cosine": p @ q / (p.norm() * q.norm()),
        "entropy_diff": (p * log_p).sum() - (q * log_q).sum(),
    }
    if squares == 0:
        del measures["hellinger"]
    return measures


def _exact(logits):
    return logits.detach().cpu().double().reshape(-1, logits.shape[-1]).requires_grad_()


def _compare(result, inputs, exact_rows, exact_inputs, on, names):
    """Weights each of the named results by row, from ±0.5 to ±1, and differentiates their sum."""
    random = torch.Generator().manual_seed(len(exact_rows))
    weights = torch.rand(len(names), len(exact_rows), generator=random) - 0.5
    weights += weights.sign() / 2
    outputs = [getattr(result, name) for name in names]
    upstream = [w.to(out.device).view_as(out) for w, out in zip(weights, outputs, strict=True)]
    got = torch.autograd.grad(outputs, inputs, upstream)
    total = sum(x.clamp(-1, 1).sum() * 0 for x in exact_inputs)
    for name, by_row in zip(names, weights.tolist(), strict=True):
        total = total + sum(w * row.get(name, 0) for w, row in zip(by_row, exact_rows, strict=True))
    for x, own, want in zip(inputs, got, torch.autograd.grad(total, exact_inputs), strict=True):
        assert (own.dtype, own.shape) == (x.dtype, x.shape)
        assert not own[x <= MASKED].any()
        _assert_gradient(own, want.view(x.shape), on, "+".join(names))
    return got


def _assert_gradient(got, want, on, name):
    """The documented tolerance, and then the rounding to 16 bits."""
    rounding = 0 if got.dtype == torch.float32 else torch.finfo(got.dtype).eps / 2
    # Triton's interpreter truncates to bfloat16, where a GPU rounds.
    rounding *= 2 if got.dtype == torch.bfloat16 and on.interpreted else 1
    got = got.cpu().double()
    np.testing.assert_allclose(got, want, 1e-5 + rounding, 1e-5, equal_nan=False, err_msg=name)


def check_stats_gradient(logits, on, names, tokens=None, temperature=1.0, k=3):
    logits = logits.detach().requires_grad_()
    if tokens is None:
        random = torch.Generator().manual_seed(0)
        tokens = on(torch.randint(logits.shape[-1], logits.shape[:-1], generator=random))
    options = {"temperature": temperature, "confidence_k": k, "backend": on.backend}
    result, exact = stepdiv.token_stats(logits, tokens, **options), _exact(logits)
    pairs = zip(exact, tokens.flatten().tolist(), strict=True)
    rows = [_stats(*pair, temperature, k) for pair in pairs]
    return _compare(result, [logits], rows, [exact], on, names)[0]


def check_divergence_gradients(p, q, on, names, wanted=(True, True), measures=None, **options):
    """No KL among the `names` may be infinite."""
    p, q = p.detach().requires_grad_(wanted[0]), q.detach().requires_grad_(wanted[1])
    result = stepdiv.divergences(p, q, measures=measures, backend=on.backend, **options)
    exact = _exact(p), _exact(q)
    rows = [_measures(*pair, **options) for pair in zip(*exact, strict=True)]
    sides = [side for side in (0, 1) if wanted[side]]
    return _compare(result, [(p, q)[i] for i in sides], rows, [exact[i] for i in sides], on, names)


def check_pairwise_gradient(logits, on, names):
    logits = logits.detach().requires_grad_()
    result, exact = stepdiv.pairwise_divergences(logits, backend=on.backend), _exact(logits)
    groups = exact.view(-1, *logits.shape[-2:])
    rows = [_measures(p, q) for group in groups for p in group for q in group]
    return _compare(result, [logits], rows, [exact], on, names)[0]
