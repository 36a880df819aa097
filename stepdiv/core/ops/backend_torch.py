"""The definitions in plain PyTorch, for any device. Everything is float32: some have no float64."""

from collections.abc import Iterator
from math import inf, nan

import torch
from torch import Tensor

from stepdiv.core.ops import layout
from stepdiv.core.ops.pairwise import exchanged
from stepdiv.core.ops.rows import Rows
from stepdiv.core.ops.state import Batch, TrackerState

NAME = "torch"
SLICED = False

_ENTRIES_AT_ONCE = 1 << 22


def refusal(device: torch.device) -> str | None:
    return None


class _Softmax:
    """
    [rows, V] logits as distributions, with 0 in every array at the masked entries.

    torch.log_softmax is not used: its sum loses up to 1e-4 over a large vocabulary.
    """

    def __init__(self, logits: Tensor, scale: float = 1.0) -> None:
        x = self.logits = logits.float().contiguous()
        self.live = ~(x <= layout.MASKED)
        self.max = x.amax(1)
        self.broken = ~self.max.isfinite() | (self.max <= layout.MASKED)
        shifted = ((x - self.max[:, None]) * scale).clamp(min=torch.finfo(torch.float32).min)
        self.shifted = shifted.where(self.live, 0)
        exps = self.shifted.exp().where(self.live, 0)
        total = exps.sum(1, keepdim=True)
        self.p = exps / total
        self.log_sum = total.log()[:, 0]
        self.log_p = (self.shifted - self.log_sum[:, None]).where(self.live, 0)
        self.entropy = self.log_sum - (self.p * self.shifted).sum(1)

    def kl(self, other: "_Softmax") -> Tensor:
        # Adding q - p, which sums to 0, cancels the rounding of the two normalisers.
        terms = self.p * (self.log_p - other.log_p) + (other.p - self.p)
        return terms.sum(1).clamp(min=0).masked_fill((self.live & ~other.live).any(1), inf)


def _stats(s: _Softmax, tokens: Tensor | None, scale: float, k: int) -> Tensor:
    width, n = s.p.shape[1], s.live.sum(1)
    centred = s.log_p + s.entropy[:, None]
    top = s.shifted.where(s.live, -inf).topk(min(max(k, 2), width)).values
    second = top[:, 1].exp() if width > 1 else 0
    k = max(k, 1)
    logprob = torch.zeros_like(s.max)
    if tokens is not None:
        at = tokens.clamp(0, width - 1)[:, None]
        logprob = s.log_p.gather(1, at).where(s.live.gather(1, at), -inf)[:, 0]
        logprob = logprob.where(tokens == at[:, 0], nan).where(tokens != layout.PADDING, 0)
    stats = {
        "logsumexp": s.max * scale + s.log_sum,
        "entropy": s.entropy,
        "varentropy": (s.p * centred * centred).sum(1),
        "self_certainty": (s.log_sum - (s.shifted / n[:, None]).sum(1) - n.float().log()).relu(),
        "max_logprob": 0 - s.log_sum,
        "margin": (1 - second) * (-s.log_sum).exp(),
        "logprob": logprob,
        "top_k_confidence": s.log_sum - top[:, :k].nan_to_num(neginf=0).sum(1) / n.clamp(max=k),
    }
    return torch.stack([stats[name] for name in layout.STATS]).masked_fill(s.broken, nan)


def _measures(first: _Softmax, second: _Softmax) -> Tensor:
    p, q = first.p, second.p
    # With t = (p - q)/(p + q), p/m is 1 + t and q/m is 1 - t.
    t = ((p - q) / (p + q)).nan_to_num(0)
    js = (p + q) / 4 * (torch.special.xlog1py(1 + t, t) + torch.special.xlog1py(1 - t, -t))
    measures = {
        "kl": first.kl(second),
        "reverse_kl": second.kl(first),
        "js": js.sum(1).clamp(0, layout.JS_CEILING),
        "hellinger": ((p.sqrt() - q.sqrt()).square().sum(1) / 2).sqrt().clamp(max=1),
        "cosine": ((p * q).sum(1) / ((p * p).sum(1) * (q * q).sum(1)).sqrt()).clamp(max=1),
        "entropy_diff": second.entropy - first.entropy,
    }
    stacked = torch.stack([measures[name] for name in layout.MEASURES])
    return stacked.masked_fill(first.broken | second.broken, nan)


def _chunks(rows: Rows) -> Iterator[tuple[int, int]]:
    step = max(1, _ENTRIES_AT_ONCE // rows.width)
    return ((start, start + step) for start in range(0, max(rows.size, 1), step))


def token_stats(
    logits: Rows, tokens: Tensor | None, scale: float, k: int, saved: Tensor | None = None
) -> Tensor:
    parts = []
    for start, stop in _chunks(logits):
        drawn = None if tokens is None else tokens[start:stop]
        parts.append(_stats(_Softmax(logits.take(start, stop), scale), drawn, scale, k))
    return torch.cat(parts, 1)


def divergences(p: Rows, q: Rows, saved: Tensor | None = None) -> Tensor:
    pairs = ((_Softmax(p.take(*chunk)), _Softmax(q.take(*chunk))) for chunk in _chunks(p))
    return torch.cat([_measures(*pair) for pair in pairs], 1)


def _stats_gradient(s: _Softmax, weights: Tensor, tokens: Tensor) -> Tensor:
    logsumexp, entropy, spread, certainty = weights[:, : layout.DENSE_STATS, None].unbind(1)
    at = tokens.clamp(0, s.p.shape[1] - 1)
    constant = torch.where(tokens == at, ~s.live.gather(1, at), tokens == layout.PADDING)
    spikes = weights[:, layout.DENSE_STATS :].masked_fill(constant, 0)
    unused = (weights[:, : layout.DENSE_STATS] == 0).all(1) & (spikes == 0).all(1)
    broken = s.broken | ((tokens != at) & (spikes != 0)).any(1)

    u = (s.log_p + s.entropy[:, None]).where(s.p > 0, 0)
    varentropy = (s.p * u * u).sum(1, True)
    of_p = logsumexp + certainty - spikes.sum(1, True) - spread * varentropy
    gradient = s.p * ((spread * u + 2 * spread - entropy) * u + of_p)
    gradient = (gradient - certainty / s.live.sum(1, True)).scatter_add_(1, at, spikes)
    return gradient.masked_fill_(broken[:, None], nan).masked_fill_(unused[:, None] | ~s.live, 0)


def _side_gradient(own: _Softmax, other: _Softmax, measures: Tensor, weights: Tensor) -> Tensor:
    """By the logits of `own`, which is the p of the [len(MEASURES), rows] measures and weights."""
    flat = measures.isinf()
    flat[layout.MEASURES.index("hellinger")] = measures[layout.MEASURES.index("hellinger")] == 0
    kl, _, _, hellinger, cosine, _ = measures.masked_fill(flat, 1)[:, :, None]
    w_kl, w_reverse, w_js, w_hellinger, w_cosine, w_entropy = weights.masked_fill(flat, 0)[
        ..., None
    ]
    p, q = own.p, other.p
    pp, qq = (p * p).sum(1, True), (q * q).sum(1, True)
    pivot = other.max[:, None] + (other.log_sum - own.log_sum)[:, None] - kl
    terms = p * w_kl * (own.shifted - (other.logits.clamp(min=layout.MASKED) - pivot))
    terms += w_reverse * (p - q) + w_js / 2 * torch.xlogy(p, (2 * p / (p + q)).nan_to_num(1))
    terms += w_hellinger / (4 * hellinger) * p.sqrt() * (p.sqrt() - q.sqrt())
    terms += w_cosine * p * (q / (pp * qq).sqrt() - cosine * p / pp) + p * w_entropy * own.shifted
    gradient = (terms - p * terms.sum(1, True)).masked_fill_(
        (own.broken | other.broken)[:, None], nan
    )
    return gradient.masked_fill_((weights == 0).all(0)[:, None] | ~own.live, 0)


def stats_backward(
    logits: Rows, saved: Tensor, weights: Tensor, tokens: Tensor, scale: float, out: Rows
) -> None:
    for start, stop in _chunks(logits):
        softmax = _Softmax(logits.take(start, stop), scale)
        out.put(
            start, stop, scale * _stats_gradient(softmax, weights[start:stop], tokens[start:stop])
        )


def divergences_backward(
    p: Rows, q: Rows, saved: Tensor, weights: Tensor, p_out: Rows | None, q_out: Rows | None
) -> None:
    for start, stop in _chunks(p):
        first, second = _Softmax(p.take(start, stop)), _Softmax(q.take(start, stop))
        measures, given = _measures(first, second), weights[start:stop].T
        if p_out is not None:
            p_out.put(start, stop, _side_gradient(first, second, measures, given))
        if q_out is not None:
            gradient = _side_gradient(second, first, exchanged(measures), exchanged(given))
            q_out.put(start, stop, gradient)


def advance(state: TrackerState, batch: Batch) -> None:
    """No shape here depends on the data: rows that do nothing go to the last slot, a spare."""
    fields, spare = state.fields[:, 0], state.slots - 1
    rows = torch.arange(batch.size, device=fields.device) if batch.rows is None else batch.rows
    slots = rows.where((rows >= 0) & (rows < spare), spare)
    records = batch.records[batch.offset : batch.offset + batch.size]
    reported = torch.where(slots == spare, rows.clamp(-(2**31), 2**31 - 1), -1)

    if batch.tokens is not None:
        commits = (batch.tokens != layout.PADDING) & (slots != spare)
        commits &= fields[layout.RULE_STATE, slots] != layout.ENDED
        if batch.late:
            commits &= fields[layout.WAITING, slots] == layout.ITS_TOKEN
        logits = state.pending[slots] if batch.late or batch.logits is None else batch.logits
        flags = (commits if batch.flags is None else batch.flags).long()
        active = slots.where(commits, spare)
        step, include, stats = _commit(state, active, logits, batch.tokens, flags)
        reported = slots.where(commits, reported)
        records[:, 1] = batch.tokens.clamp(-(2**31), 2**31 - 1)
        records[:, 2] = step
        records[:, 3] = 2 * batch.launch + include.int()
        records.view(torch.float32)[:, len(layout.RECORD_HEAD) :] = stats.T
    records[:, 0] = reported

    if batch.late and batch.logits is not None:
        state.pending[slots] = batch.logits.float()
        fields[layout.WAITING].index_fill_(0, slots, layout.ITS_TOKEN)
    else:
        fields[layout.WAITING].index_fill_(0, slots, layout.NOTHING)


def _commit(
    state: TrackerState, slots: Tensor, logits: Tensor, tokens: Tensor, flags: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Move each slot on by its token, and return the tokens' steps, inclusion and statistics."""
    fields, tables = state.fields[:, 0], state.tables
    at = tokens.clamp(0, state.width - 1)
    kind = tables.kinds[at]
    move = tables.moves[kind // 2, flags, fields[layout.RULE_STATE, slots]]
    include = (move & 2) != 0
    step = fields[layout.STEP, slots] + move % 2
    earlier = fields[layout.TOKENS_IN_STEP, slots] * (1 - move % 2)
    fields[layout.RULE_STATE, slots] = (move // 4).where((kind & flags & 1) == 0, layout.ENDED)
    fields[layout.STEP, slots] = step
    fields[layout.TOKENS_IN_STEP, slots] = earlier + 1

    softmax = _Softmax(logits, state.scale)
    p = (softmax.p * layout.SUM_SCALE).masked_fill(softmax.broken[:, None], nan)
    weights = (tables.weights[:, at] * include).T[:, :, None]
    before = state.sums[slots, step % state.depth].where(earlier[:, None, None] > 0, 0)
    state.sums[slots, step % state.depth] = before + (weights * p[:, None]).where(weights > 0, 0)
    return step, include, _stats(softmax, tokens, state.scale, state.k)
