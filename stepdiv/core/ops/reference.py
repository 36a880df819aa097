"""The definitions in float64, one row at a time, for `stepdiv doctor` and the tests."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepdiv.core.ops.layout import MASKED, MEASURES, PADDING, STATS

Floats = NDArray[np.float64]


def _rows(logits: Tensor) -> Floats:
    return logits.detach().cpu().to(torch.float64).reshape(-1, logits.shape[-1]).numpy()


def log_softmax(row: Floats, temperature: float = 1.0) -> Floats | None:
    """ln p, with -inf at the masked entries; None if the row is broken."""
    if not MASKED < row.max() < math.inf:
        return None
    shifted = np.where(row > MASKED, row - row.max(), -math.inf) / temperature
    return shifted - np.log(np.exp(shifted).sum())


def _row_stats(row: Floats, token: int, temperature: float, k: int) -> list[float]:
    log_p = log_softmax(row, temperature)
    if log_p is None:
        return [math.nan] * len(STATS)
    live = np.sort(log_p[row > MASKED])[::-1]
    p = np.exp(live)
    entropy = -(p * live).sum()
    return [
        row.max() / temperature - live[0],
        entropy,
        (p * (live + entropy) ** 2).sum(),
        -live.mean() - math.log(len(live)),
        live[0],
        p[0] - p[1:2].sum(),
        0.0 if token == PADDING else log_p[token],
        -live[: max(k, 1)].mean(),
    ]


def _kl(log_p: Floats, log_q: Floats) -> float:
    live = log_p > -math.inf
    if (log_q[live] == -math.inf).any():
        return math.inf
    return (np.exp(log_p[live]) * (log_p[live] - log_q[live])).sum()


def measures(log_p: Floats | None, log_q: Floats | None, beta: float = 0.5) -> list[float]:
    if log_p is None or log_q is None:
        return [math.nan] * len(MEASURES)
    p, q = np.exp(log_p), np.exp(log_q)
    log_m = np.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
    return [
        _kl(log_p, log_q),
        _kl(log_q, log_p),
        beta * _kl(log_p, log_m) + (1 - beta) * _kl(log_q, log_m),
        math.sqrt(((np.sqrt(p) - np.sqrt(q)) ** 2).sum() / 2),
        (p * q).sum() / math.sqrt((p * p).sum() * (q * q).sum()),
        (p[p > 0] * log_p[p > 0]).sum() - (q[q > 0] * log_q[q > 0]).sum(),
    ]


def _columns(names: tuple[str, ...], rows: list[list[float]], like: Tensor) -> dict[str, Floats]:
    table = np.array(rows).reshape(*like.shape[:-1], len(names))
    return {name: table[..., i] for i, name in enumerate(names)}


def token_stats(
    logits: Tensor, tokens: Tensor | None = None, temperature: float = 1.0, confidence_k: int = 0
) -> dict[str, Floats]:
    rows = _rows(logits)
    ids = [PADDING] * len(rows) if tokens is None else tokens.flatten().tolist()
    stats = [_row_stats(*pair, temperature, confidence_k) for pair in zip(rows, ids, strict=True)]
    return _columns(STATS, stats, logits)


def divergences(
    p_logits: Tensor, q_logits: Tensor, temperature: float = 1.0, beta: float = 0.5
) -> dict[str, Floats]:
    pairs = zip(_rows(p_logits), _rows(q_logits), strict=True)
    logs = ((log_softmax(p, temperature), log_softmax(q, temperature)) for p, q in pairs)
    return _columns(MEASURES, [measures(*pair, beta) for pair in logs], p_logits)


def tolerance_used(result: object, expected: dict[str, Floats]) -> float:
    """The worst error of the result's fields, as a share of 1e-5 + 1e-5·|x|. Up to 1 is right."""
    worst = 0.0
    for name, want in expected.items():
        if (field := getattr(result, name, None)) is not None:
            got = field.cpu().double().numpy()
            with np.errstate(invalid="ignore"):
                share = np.nan_to_num(abs(got - want) / (1e-5 + 1e-5 * abs(want)), nan=math.inf)
            same = (got == want) | (np.isnan(got) & np.isnan(want))
            worst = max(worst, np.where(same, 0, share).max(initial=0))
    return float(worst)
