"""stepdiv watches a language model reason and says, step by step, how far to trust it."""

import importlib
from typing import TYPE_CHECKING, Any

from stepdiv._version import __version__
from stepdiv.ops.divergence import Divergences, divergences, pairwise_divergences
from stepdiv.ops.stats import TokenStats, entropy, self_certainty, token_stats
from stepdiv.trace.storage import load, save
from stepdiv.trace.trace import Trace
from stepdiv.tracking.tracker import Tracker

# These need transformers or scikit-learn, which take seconds to import.
_LAZY = {
    "Recording": "hosts.recording",
    "StepDivProcessor": "hosts.processor",
    "TraceFeatures": "learn.features",
    "record": "hosts.recording",
    "score": "probes.scoring",
}

if TYPE_CHECKING:
    from stepdiv.hosts.processor import StepDivProcessor
    from stepdiv.hosts.recording import Recording, record
    from stepdiv.learn.features import TraceFeatures
else:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'stepdiv' has no attribute {name!r}")
        return getattr(importlib.import_module(f"stepdiv.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Divergences",
    "Recording",
    "StepDivProcessor",
    "TokenStats",
    "Trace",
    "TraceFeatures",
    "Tracker",
    "__version__",
    "divergences",
    "entropy",
    "load",
    "pairwise_divergences",
    "record",
    "save",
    "self_certainty",
    "token_stats",
]
