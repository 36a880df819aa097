"""Other ways to get the same numbers. Each is made by a function, which raises if it cannot be."""

import importlib
import importlib.util
import itertools
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from sizes import GPU, TINY
from torch import Tensor

Peer = Callable[..., dict[str, Any] | Tensor]
Makers = dict[str, Callable[[], Peer]]


class UnsuitedError(Exception):
    """The peer is not meant for this device or size."""


def stats(logits: Tensor) -> dict[str, Tensor]:
    log_p = logits.float().log_softmax(-1)
    return {
        "entropy": -(log_p.exp() * log_p).sum(-1),
        "self_certainty": -log_p.mean(-1) - math.log(logits.shape[-1]),
    }


def update(logits: Tensor, step_sums: Tensor) -> dict[str, Tensor]:
    log_p = logits.float().log_softmax(-1)
    p = log_p.exp()
    step_sums += p
    return {
        "entropy": -(p * log_p).sum(-1),
        "self_certainty": -log_p.mean(-1) - math.log(logits.shape[-1]),
    }


def divergences(p_logits: Tensor, q_logits: Tensor) -> dict[str, Tensor]:
    log_p, log_q = p_logits.float().log_softmax(-1), q_logits.float().log_softmax(-1)
    p, q = log_p.exp(), log_q.exp()
    log_m = ((p + q) / 2).log()
    return {
        "kl": (p * (log_p - log_q)).sum(-1),
        "js": (p * (log_p - log_m) + q * (log_q - log_m)).sum(-1) / 2,
        "hellinger": ((p.sqrt() - q.sqrt()).square().sum(-1) / 2).sqrt(),
        "cosine": (p * q).sum(-1) / (p.norm(dim=-1) * q.norm(dim=-1)),
    }


def observe(
    logits: Tensor, tokens: Tensor, opens: Tensor, pending: Tensor, step_sums: Tensor
) -> dict[str, Tensor]:
    """Commits the tokens of the `pending` ln p, and puts those of these logits in their place."""
    logprob = pending.gather(-1, tokens[:, None])[:, 0]
    step_sums.copy_(step_sums.where(~opens[:, None], 0) + pending.exp())
    pending.copy_(log_p := logits.float().log_softmax(-1))
    return {
        "logprob": logprob,
        "entropy": -(log_p.exp() * log_p).sum(-1),
        "self_certainty": -log_p.mean(-1) - math.log(logits.shape[-1]),
    }


def close_step(sums: Tensor) -> Tensor:
    return (sums / sums.sum()).clamp(min=2.0**-126)


def between_steps(p: Tensor, q: Tensor) -> dict[str, Tensor]:
    log_p, log_q, log_m = p.log(), q.log(), ((p + q) / 2).log()
    return {
        "kl": (p * (log_p - log_q)).sum(),
        "js": (p * (log_p - log_m) + q * (log_q - log_m)).sum() / 2,
        "hellinger": ((p.sqrt() - q.sqrt()).square().sum() / 2).sqrt(),
        "cosine": (p * q).sum() / (p.norm() * q.norm()),
    }


class CompiledTracker:
    """A tracker's work, by the three formulas above. The steps' boundaries come free."""

    def __init__(self) -> None:
        torch.compiler.reset()
        self._observe, self._close, self._compare = (
            torch.compile(formula, dynamic=False)
            for formula in (observe, close_step, between_steps)
        )

    def __call__(
        self, logits: list[Tensor], tokens: list[Tensor], opens: Tensor
    ) -> tuple[list[dict[str, Tensor]], list[Any], list[Any]]:
        """The tokens' statistics, and each row's CSD and SFC. `opens` is [T, B], on the host."""
        pending = torch.zeros_like(logits[0], dtype=torch.float32)
        sums, flags = torch.zeros_like(pending), opens.to(pending.device)
        steps: list[list[Tensor]] = [[] for _ in sums]
        statistics = [self._observe(logits[0], tokens[0], flags[0], pending, sums)]
        for t, drawn in enumerate(tokens):
            for row in opens[t].nonzero()[:, 0].tolist() if t else ():
                steps[row].append(self._close(sums[row]))
            if t + 1 < len(tokens):
                statistics.append(self._observe(logits[t + 1], drawn, flags[t], pending, sums))
        sums = sums.where(~flags[-1, :, None], 0) + pending.exp()
        for row, kept in enumerate(steps):
            kept.append(self._close(sums[row]))
        csd = [[self._compare(*pair) for pair in itertools.pairwise(kept)] for kept in steps]
        sfc = [[self._compare(p, kept[-1]) for p in kept[:-2]] for kept in steps]
        return statistics, csd, sfc


def _log_softmax(logits: Tensor) -> Tensor:
    """In float32, or in float64 for the reference."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(-1)


def stats_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    log_p = _log_softmax(logits)
    logsumexp = logits.to(log_p.dtype).logsumexp(-1)
    self_certainty = -log_p.mean(-1) - math.log(logits.shape[-1])
    logprob = log_p.gather(-1, tokens[:, None])[:, 0]
    return logsumexp - (log_p.exp() * log_p).sum(-1) + self_certainty + logprob


def kl_loss(student: Tensor, teacher: Tensor) -> Tensor:
    log_p, log_q = _log_softmax(teacher), _log_softmax(student)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def divergences_loss(student: Tensor, teacher: Tensor) -> Tensor:
    log_p, log_q = _log_softmax(teacher), _log_softmax(student)
    p, q = log_p.exp(), log_q.exp()
    log_m = ((p + q) / 2).log()
    both_kls = ((p - q) * (log_p - log_q)).sum(-1)
    js = (p * (log_p - log_m) + q * (log_q - log_m)).sum(-1) / 2
    return both_kls + js + ((p.sqrt() - q.sqrt()).square().sum(-1) / 2).sqrt()


def kl(p_logits: Tensor, q_logits: Tensor) -> dict[str, Tensor]:
    return {"kl": kl_loss(q_logits, p_logits)}


def linear_cross_entropy(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    return -_log_softmax(hidden @ weight.T).gather(-1, tokens[:, None]).mean()


def linear_js(hidden: Tensor, weight: Tensor, teacher: Tensor, teacher_weight: Tensor) -> Tensor:
    log_p, log_q = _log_softmax(teacher @ teacher_weight.T), _log_softmax(hidden @ weight.T)
    log_m = torch.logaddexp(log_p, log_q) - math.log(2)
    return (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum(-1).mean() / 2


def plain(formula: Peer) -> Makers:
    def compiled() -> Peer:
        torch.compiler.reset()  # each shape gets its own best code
        return torch.compile(formula, dynamic=False)

    return {"eager": lambda: formula, "torch.compile": compiled}


def _need(suited: bool, reason: str) -> None:
    if not suited:
        raise UnsuitedError(reason)


def _lm_polygraph(rows: int) -> Peer:
    _need(not GPU and rows <= 64, "it loops over rows in Python, on the CPU")
    # Its packages import some thirty libraries that these two classes never use.
    spec = importlib.util.find_spec("lm_polygraph") if "lm_polygraph" not in sys.modules else None
    if spec and spec.submodule_search_locations:
        for name in ("", ".stat_calculators", ".estimators", ".utils", ".utils.model"):
            stub = sys.modules[f"lm_polygraph{name}"] = types.ModuleType(f"lm_polygraph{name}")
            stub.__path__ = [spec.submodule_search_locations[0] + name.replace(".", "/")]
            vars(stub).update(Model=object, WhiteboxModel=object)
    entropy = importlib.import_module("lm_polygraph.stat_calculators.entropy").EntropyCalculator()
    certainty = importlib.import_module("lm_polygraph.estimators.self_certainty").SelfCertainty()

    def run(logits: Tensor) -> dict[str, Any]:
        given = {"greedy_log_probs": logits.float().log_softmax(-1)[:, None].numpy()}
        return {
            "entropy": torch.tensor(entropy(given)["entropy"])[:, 0],
            "self_certainty": -torch.tensor(certainty(given)),
        }

    return run


def _trl_entropy(rows: int) -> Peer:
    if not GPU:
        from trl.trainer.utils import entropy_from_logits

        return lambda x: {"entropy": entropy_from_logits(x)}
    from trl.kernels import selective_log_softmax_and_entropy as fused

    tokens = torch.zeros(rows, dtype=torch.int64, device="cuda")
    return lambda x: {"entropy": fused(x, tokens)[1]}


def for_stats(rows: int) -> Makers:
    others = {"TRL": lambda: _trl_entropy(rows), "lm-polygraph": lambda: _lm_polygraph(rows)}
    return plain(stats) | others


def _liger(with_js: bool) -> Peer:
    _need(GPU, "it needs a GPU")
    from liger_kernel.transformers.jsd import LigerJSD
    from liger_kernel.transformers.kl_div import LigerKLDIVLoss

    losses = {"mean kl": LigerKLDIVLoss(reduction="batchmean", log_target=True)}
    losses |= {"mean js": LigerJSD()} if with_js else {}

    def run(p: Tensor, q: Tensor) -> dict[str, Any]:
        log_p, log_q = p.float().log_softmax(-1), q.float().log_softmax(-1)
        return {name: loss(log_q, log_p) for name, loss in losses.items()}

    return run


def for_divergences() -> Makers:
    return plain(divergences) | {"Liger": lambda: _liger(with_js=True)}


def for_kl() -> Makers:
    return plain(kl) | {"Liger": lambda: _liger(with_js=False)}


def _liger_linear_cross_entropy() -> Peer:
    _need(GPU, "it needs a GPU")
    from liger_kernel.transformers.fused_linear_cross_entropy import (
        LigerFusedLinearCrossEntropyLoss,
    )

    loss = LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)
    return lambda hidden, weight, tokens: loss(weight, hidden, tokens)


def _liger_linear_js() -> Peer:
    _need(GPU, "it needs a GPU")
    from liger_kernel.transformers.fused_linear_jsd import LigerFusedLinearJSD

    loss = LigerFusedLinearJSD(jsd_beta=0.5, accum_dtype=torch.float32)
    return lambda *heads: loss(*heads, None)


_TRL_ON_CPU = "its kernels need a GPU"  # its fallback is good for trying these calls


def _trl_linear_cross_entropy() -> Peer:
    _need(GPU or TINY, _TRL_ON_CPU)
    from trl.kernels import ChunkedLogProbFunction

    # The temperature, chunk size, softcap, scale and further outputs that its trainers pass.
    options = (1.0, 32_768, None, 1.0, ("entropy",))

    def run(hidden: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
        return -ChunkedLogProbFunction.apply(hidden, weight, None, tokens, *options)[0].mean()

    return run


def _trl_linear_js() -> Peer:
    _need(GPU or TINY, _TRL_ON_CPU)
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    def run(hidden: Tensor, weight: Tensor, *teacher: Tensor) -> Tensor:
        return ChunkedDivergenceFunction.apply(hidden, weight, None, *teacher, None, 0.5)[0].mean()

    return run


def for_linear_cross_entropy() -> Makers:
    others = {"TRL": _trl_linear_cross_entropy, "Liger": _liger_linear_cross_entropy}
    return {"eager": lambda: linear_cross_entropy} | others


def for_linear_js() -> Makers:
    return {"eager": lambda: linear_js, "TRL": _trl_linear_js, "Liger": _liger_linear_js}
