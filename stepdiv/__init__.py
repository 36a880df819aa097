"""stepdiv watches a language model reason and says, step by step, how far to trust it."""

import importlib
from typing import TYPE_CHECKING, Any

from stepdiv._version import __version__
from stepdiv.ops.divergence import Divergences, divergences, pairwise_divergences
from stepdiv.ops.stats import TokenStats, entropy, self_certainty, token_stats
from stepdiv.trace.joining import join
from stepdiv.trace.storage import load, save
from stepdiv.trace.trace import Trace
from stepdiv.tracking.courier import Step
from stepdiv.tracking.tracker import Tracker

# These need transformers or scikit-learn, which take seconds to import.
_LAZY = {
    "ConfidenceCut": "hosts.cutting",
    "CorrectnessClassifier": "learn.classifier",
    "Gate": "learn.gate",
    "Recording": "hosts.recording",
    "SequenceClassifier": "learn.sequence",
    "StepClassifier": "learn.steps",
    "StepDivProcessor": "hosts.processor",
    "TraceFeatures": "learn.features",
    "load_estimator": "learn.storage",
    "record": "hosts.recording",
    "save_estimator": "learn.storage",
    "score": "probes.scoring",
    "vote": "learn.votes",
}
_MODULES = ("estimators", "metrics", "plot", "report", "vllm")

if TYPE_CHECKING:
    from stepdiv import estimators, metrics, plot, report, vllm
    from stepdiv.hosts.cutting import ConfidenceCut
    from stepdiv.hosts.processor import StepDivProcessor
    from stepdiv.hosts.recording import Recording, record
    from stepdiv.learn.classifier import CorrectnessClassifier
    from stepdiv.learn.features import TraceFeatures
    from stepdiv.learn.gate import Gate
    from stepdiv.learn.sequence import SequenceClassifier
    from stepdiv.learn.steps import StepClassifier
    from stepdiv.learn.storage import load_estimator, save_estimator
    from stepdiv.learn.votes import vote
    from stepdiv.probes.scoring import score
else:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"stepdiv.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'stepdiv' has no attribute {name!r}")
        return getattr(importlib.import_module(f"stepdiv.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "ConfidenceCut",
    "CorrectnessClassifier",
    "Divergences",
    "Gate",
    "Recording",
    "SequenceClassifier",
    "Step",
    "StepClassifier",
    "StepDivProcessor",
    "TokenStats",
    "Trace",
    "TraceFeatures",
    "Tracker",
    "__version__",
    "divergences",
    "entropy",
    "estimators",
    "join",
    "load",
    "load_estimator",
    "metrics",
    "pairwise_divergences",
    "plot",
    "record",
    "report",
    "save",
    "save_estimator",
    "score",
    "self_certainty",
    "token_stats",
    "vllm",
    "vote",
]
