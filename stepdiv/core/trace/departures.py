"""Where the other model departs in one compared trace, for every display of it."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from stepdiv.core.trace.comparison import Comparison
    from stepdiv.core.trace.trace import Trace

PREFIX = "compare/"
KL, SAME_TOP, OTHER_TOKEN = PREFIX + "kl", PREFIX + "same_top", PREFIX + "top_token"

# The least keeps rounding errors pale. A quarter of each is a short number, for the key.
_DARKEST_KLS = (0.01, 0.02, 0.04, 0.1, 0.2, 0.4, 1.0, 2.0, 4.0, 10.0)


def is_compared(trace: "Trace") -> bool:
    """Whether two models were compared at any of its tokens."""
    return KL in trace.tokens and bool(trace.tokens["included"].any())


def comparison_of(trace: "Trace") -> "Comparison":
    from stepdiv.core.trace.comparison import Comparison  # which needs `Trace`, as that needs this

    return Comparison([trace])


def rank(trace: "Trace") -> tuple[int, float]:
    """A key that sorts the broken first, then by falling mean KL, and the uncompared last."""
    if not is_compared(trace):
        return 2, 0
    kl = comparison_of(trace).kl
    return (0, 0) if math.isnan(kl) else (1, -kl)


def darkest_kl(traces: Iterable["Trace"]) -> float:
    """
    The KL of the darkest shade: a round number over that of 99% of the tokens.

    No fixed scale would do, since 8-bit weights give a hundredth of the KL of 4-bit ones.
    """
    columns = (t.tokens[KL][t.tokens["included"]] for t in traces if is_compared(t))
    values = np.concatenate([np.zeros(1, np.float32), *columns])
    high = np.percentile(values[np.isfinite(values)], 99)
    return next((kl for kl in _DARKEST_KLS if kl >= high), _DARKEST_KLS[-1])


def kl_text(kl: float) -> str:
    if not math.isfinite(kl):
        return "NaN" if math.isnan(kl) else "inf"
    if kl == 0 or kl >= 0.01:
        return f"{kl:.3f}"
    return f"{kl:.4f}" if kl >= 0.001 else f"{kl:.1e}"


def figures_in_words(trace: "Trace") -> str:
    compared = comparison_of(trace)
    if compared.broken:
        return f"mean KL NaN (broken logits at {compared.broken:,} of the tokens)"
    return f"mean KL {kl_text(compared.kl)}, same top token {compared.same_top:.1%}"


def other_top(trace: "Trace", places: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Whether the two models find different tokens likeliest, at each of these tokens."""
    differs: NDArray[np.bool_] = trace.tokens[SAME_TOP][places] == 0
    differs &= trace.tokens["included"][places]
    return differs


def highest_tokens(trace: "Trace", step: int, most: int = 3) -> str:
    """A step's token of the highest KL, and the highest that the other would have replaced."""
    tokens, start = trace.tokens, trace.steps["start"][step]
    places = np.arange(start, start + trace.steps["length"][step])
    places = places[tokens["included"][places]]
    falling = places[np.argsort(tokens[KL][places], kind="stable")[::-1]]  # NaN sorts as highest
    texts, others = tokens["text"], tokens[OTHER_TOKEN]
    differing = falling[other_top(trace, falling)].tolist()
    instead = {at: f" -> {others[at]!r}" for at in differing if others[at] != texts[at]}
    chosen = [*dict.fromkeys([*falling[:1].tolist(), *instead])][:most]
    names = {at: repr(texts[at]) for at in chosen}
    if trace.finish_reason == "stop" and not texts[-1]:
        names[trace.n_tokens - 1] = "the end"
    return ", ".join(
        f"{names[at]}{instead.get(at, '')} (KL {kl_text(tokens[KL][at])})" for at in chosen
    )


def model_names(traces: Iterable["Trace"]) -> tuple[str, str]:
    """The first model and the other, as far as the traces' settings name them."""
    settings = [trace.settings for trace in traces if is_compared(trace)]

    def side(prefix: str, unnamed: str) -> str:
        pairs = ((x.get(f"{prefix}model") or unnamed, x.get(f"{prefix}adapter")) for x in settings)
        names = (f"{name} with the adapter {on}" if on else str(name) for name, on in pairs)
        return " and ".join(dict.fromkeys(names))

    return side("", "the first model"), side("other_", "the other model")


def models_in_words(traces: Iterable["Trace"]) -> str:
    first, other = model_names(traces)
    return f"{other} against {first}"
