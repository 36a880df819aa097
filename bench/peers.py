"""Other ways to get the same numbers. A peer that is not installed is left out."""

import contextlib
import importlib
import importlib.util
import math
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Peer = Callable[..., dict[str, Any] | Tensor]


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


def plain(formula: Peer) -> dict[str, Peer]:
    torch.compiler.reset()  # each shape gets its own best code
    return {"eager": formula, "torch.compile": torch.compile(formula, dynamic=False)}


def _lm_polygraph() -> Peer:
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


def for_stats(logits: Tensor) -> dict[str, Peer]:
    peers = plain(stats)
    with contextlib.suppress(ImportError):
        if logits.is_cuda:
            from trl.kernels import selective_log_softmax_and_entropy as fused

            tokens = logits.new_zeros(len(logits), dtype=torch.int64)
            peers["TRL"] = lambda x: {"entropy": fused(x, tokens)[1]}
        else:
            from trl.trainer.utils import entropy_from_logits

            peers["TRL"] = lambda x: {"entropy": entropy_from_logits(x)}
    with contextlib.suppress(ImportError):
        if logits.is_cpu and len(logits) <= 64:  # it loops over rows in Python
            peers["lm-polygraph"] = _lm_polygraph()
    return peers


def for_divergences(logits: Tensor) -> dict[str, Peer]:
    peers = plain(divergences)
    with contextlib.suppress(ImportError):
        if logits.is_cuda:
            from liger_kernel.transformers.jsd import LigerJSD
            from liger_kernel.transformers.kl_div import LigerKLDIVLoss

            kl, js = LigerKLDIVLoss(reduction="batchmean", log_target=True), LigerJSD()

            def liger(p: Tensor, q: Tensor) -> dict[str, Any]:
                log_p, log_q = p.float().log_softmax(-1), q.float().log_softmax(-1)
                return {"mean kl": kl(log_q, log_p), "mean js": js(log_q, log_p)}

            peers["Liger"] = liger
    return peers
