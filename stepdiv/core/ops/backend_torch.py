"""The definitions in plain PyTorch, for any device. Everything is float32: some have no float64."""

from collections.abc import Callable, Iterator
from math import inf, nan

import torch
from torch import Tensor

from stepdiv.core.ops import layout
from stepdiv.core.ops.layout import PLAIN_PAIR, PairOptions, Scale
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

    def __init__(self, logits: Tensor, scale: Scale) -> None:
        x = self.logits = logits.float().contiguous()
        self.scale = scale[:, None] if isinstance(scale, Tensor) else x.new_full((1, 1), scale)
        self.skipped = self.scale[:, 0] == 0
        self.live = ~(x <= layout.MASKED)
        self.max = x.amax(1)
        self.broken = ~self.max.isfinite() | (self.max <= layout.MASKED) | self.scale[:, 0].isnan()
        shifted = ((x - self.max[:, None]) * self.scale).clamp(min=torch.finfo(torch.float32).min)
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


def _stats(s: _Softmax, tokens: Tensor | None, k: int) -> Tensor:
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
        "logsumexp": s.max * s.scale[:, 0] + s.log_sum,
        "entropy": s.entropy,
        "varentropy": (s.p * centred * centred).sum(1),
        "self_certainty": (s.log_sum - (s.shifted / n[:, None]).sum(1) - n.float().log()).relu(),
        "max_logprob": 0 - s.log_sum,
        "margin": (1 - second) * (-s.log_sum).exp(),
        "logprob": logprob,
        "top_k_confidence": s.log_sum - top[:, :k].nan_to_num(neginf=0).sum(1) / n.clamp(max=k),
    }
    stacked = torch.stack([stats[name] for name in layout.STATS])
    return stacked.masked_fill(s.broken, nan).masked_fill(s.skipped, 0)


def _js(first: _Softmax, second: _Softmax, beta: float) -> Tensor:
    p, q = first.p, second.p
    m = beta * p + (1 - beta) * q
    # With t = (p - q)/m, p/m is 1 + (1 - β)·t and q/m is 1 - β·t.
    t = ((p - q) / m).nan_to_num(0)
    up, down = ((1 - beta) * t).clamp(min=-1), (-beta * t).clamp(min=-1)
    terms = beta * torch.special.xlog1py(1 + up, up) + (1 - beta) * torch.special.xlog1py(
        1 + down, down
    )
    return (m * terms).sum(1).clamp(0, layout.JS_CEILING)


def _measures(first: _Softmax, second: _Softmax, options: PairOptions) -> Tensor:
    p, q = first.p, second.p
    formulas: dict[str, Callable[[], Tensor]] = {
        "kl": lambda: first.kl(second),
        "reverse_kl": lambda: second.kl(first),
        "js": lambda: _js(first, second, options.beta),
        "hellinger": lambda: ((p.sqrt() - q.sqrt()).square().sum(1) / 2).sqrt().clamp(max=1),
        "cosine": lambda: ((p * q).sum(1) / ((p * p).sum(1) * (q * q).sum(1)).sqrt()).clamp(max=1),
        "entropy_diff": lambda: second.entropy - first.entropy,
    }
    measures = [
        formulas[name]() if options.measures >> i & 1 else torch.zeros_like(first.max)
        for i, name in enumerate(layout.MEASURES)
    ]
    stacked = torch.stack(measures).masked_fill(first.broken | second.broken, nan)
    return stacked.masked_fill(first.skipped, 0)


def _chunks(rows: Rows, scale: Scale) -> Iterator[tuple[slice, _Softmax]]:
    step = max(1, _ENTRIES_AT_ONCE // rows.width)
    for start in range(0, max(rows.size, 1), step):
        some = slice(start, start + step)
        yield some, _Softmax(rows.take(some), scale[some] if isinstance(scale, Tensor) else scale)


def _pairs(p: Rows, q: Rows, scale: Scale) -> Iterator[tuple[slice, _Softmax, _Softmax]]:
    for (some, first), (_, second) in zip(_chunks(p, scale), _chunks(q, scale), strict=True):
        yield some, first, second


def token_stats(
    logits: Rows, tokens: Tensor | None, scale: Scale, k: int, saved: Tensor | None = None
) -> Tensor:
    out = logits.new_floats(len(layout.STATS), logits.size)
    for some, softmax in _chunks(logits, scale):
        out[:, some] = _stats(softmax, None if tokens is None else tokens[some], k)
        if saved is not None:
            saved.view(-1, layout.SAVED_ROW_WORDS)[some, 0] = softmax.max
    return out


def divergences(
    p: Rows, q: Rows, saved: Tensor | None = None, options: PairOptions = PLAIN_PAIR
) -> Tensor:
    pairs = _pairs(p, q, options.scale)
    return torch.cat([_measures(first, second, options) for _, first, second in pairs], 1)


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
    return _by_logits(s, gradient, broken, unused)


def _by_logits(s: _Softmax, by_z: Tensor, broken: Tensor, unused: Tensor) -> Tensor:
    gradient = by_z.mul_(s.scale).masked_fill_(broken[:, None], nan)
    return gradient.masked_fill_((unused | s.skipped)[:, None] | ~s.live, 0)


def _side_gradient(
    own: _Softmax, other: _Softmax, measures: Tensor, weights: Tensor, beta: float
) -> Tensor:
    """By the logits of `own`, which is the p of the [len(MEASURES), rows] measures and weights."""
    kl, _, _, hellinger, cosine, _ = measures[..., None]
    w_kl, w_reverse, w_js, w_hellinger, w_cosine, w_entropy = weights[..., None]
    p, q = own.p, other.p
    pp, qq = (p * p).sum(1, True), (q * q).sum(1, True)
    offset = (other.log_sum - own.log_sum)[:, None] - kl.nan_to_num(posinf=0)
    pivot = other.max[:, None] + offset / own.scale
    gap = own.shifted - (other.logits.clamp(min=layout.MASKED) - pivot) * own.scale
    terms = p * w_kl * gap + w_reverse * (p - q)
    terms += w_js * beta * torch.xlogy(p, (p / (beta * p + (1 - beta) * q)).nan_to_num(1, 1))
    w_hellinger = (w_hellinger / (4 * hellinger)).masked_fill(hellinger == 0, 0)
    terms += w_hellinger * p.sqrt() * (p.sqrt() - q.sqrt())
    terms += w_cosine * p * (q / (pp * qq).sqrt() - cosine * p / pp) + p * w_entropy * own.shifted
    broken = own.broken | other.broken | (kl.isinf() & (w_kl != 0))[:, 0]
    return _by_logits(own, terms - p * terms.sum(1, True), broken, (weights == 0).all(0))


def stats_backward(
    logits: Rows, saved: Tensor, weights: Tensor, tokens: Tensor, scale: Scale, out: Rows
) -> None:
    for some, softmax in _chunks(logits, scale):
        out.put(some, _stats_gradient(softmax, weights[some], tokens[some]))


def divergences_backward(
    p: Rows,
    q: Rows,
    saved: Tensor,
    weights: Tensor,
    p_out: Rows | None,
    q_out: Rows | None,
    options: PairOptions = PLAIN_PAIR,
) -> None:
    for some, first, second in _pairs(p, q, options.scale):
        measures, given = _measures(first, second, options), weights[some].T
        if p_out is not None:
            p_out.put(some, _side_gradient(first, second, measures, given, options.beta))
        if q_out is not None:
            as_p = exchanged(measures), exchanged(given), 1 - options.beta
            q_out.put(some, _side_gradient(second, first, *as_p))


def log_normalise(sums: Rows, out: Rows) -> None:
    rows = sums.take(slice(None))
    out.put(slice(None), (rows / rows.sum(-1, keepdim=True)).clamp_(min=2.0**-126).log_())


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
        state.pending[slots] = batch.logits.to(state.pending.dtype)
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
    return step, include, _stats(softmax, tokens, state.k)
