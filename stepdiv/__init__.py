"""stepdiv watches a language model reason and says, step by step, how far to trust it."""

import importlib
from typing import TYPE_CHECKING, Any

from stepdiv import _moved
from stepdiv._version import __version__
from stepdiv.core.integrations.completions import from_completion
from stepdiv.core.ops.divergence import divergences, pairwise_divergences
from stepdiv.core.ops.linear import linear_divergences, linear_token_stats
from stepdiv.core.ops.results import Divergences, TokenStats
from stepdiv.core.ops.stats import entropy, logprobs, self_certainty, token_stats
from stepdiv.core.trace.joining import join
from stepdiv.core.trace.spans import Span
from stepdiv.core.trace.storage import load, save, scan
from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.callbacks import Step
from stepdiv.core.tracking.tracker import Tracker

_moved.install()

# These need transformers or scikit-learn, which take seconds to import.
_LAZY = {
    "ConfidenceCut": "core.integrations.cutting",
    "CorrectnessClassifier": "toolkit.classifiers.correctness_classifier",
    "Evaluation": "toolkit.evaluation.evaluate",
    "Gate": "toolkit.classifiers.gate",
    "Grade": "toolkit.data.grading",
    "Recording": "core.integrations.recording",
    "SequenceClassifier": "toolkit.classifiers.sequence_classifier",
    "StepClassifier": "toolkit.classifiers.step_classifier",
    "StepDivProcessor": "core.integrations.processor",
    "TraceFeatures": "toolkit.classifiers.features",
    "evaluate": "toolkit.evaluation.evaluate",
    "grade": "toolkit.data.grading",
    "load_estimator": "toolkit.classifiers.persistence",
    "record": "core.integrations.recording",
    "same_answer": "toolkit.data.equivalence",
    "save_estimator": "toolkit.classifiers.persistence",
    "score": "core.scoring.score",
    "settled": "toolkit.classifiers.voting",
    "review": "toolkit.report.review",
    "Doubt": "toolkit.report.review",
    "read_labels": "toolkit.data.verdicts",
    "to_pandas": "toolkit.report.export",
    "vote": "toolkit.classifiers.voting",
}
_MODULES = ("estimators", "metrics", "plot", "report", "vllm")

if TYPE_CHECKING:
    from stepdiv import estimators, metrics, plot, report, vllm
    from stepdiv.core.integrations.cutting import ConfidenceCut
    from stepdiv.core.integrations.processor import StepDivProcessor
    from stepdiv.core.integrations.recording import Recording, record
    from stepdiv.core.scoring.score import score
    from stepdiv.toolkit.classifiers.correctness_classifier import CorrectnessClassifier
    from stepdiv.toolkit.classifiers.features import TraceFeatures
    from stepdiv.toolkit.classifiers.gate import Gate
    from stepdiv.toolkit.classifiers.persistence import load_estimator, save_estimator
    from stepdiv.toolkit.classifiers.sequence_classifier import SequenceClassifier
    from stepdiv.toolkit.classifiers.step_classifier import StepClassifier
    from stepdiv.toolkit.classifiers.voting import settled, vote
    from stepdiv.toolkit.data.equivalence import same_answer
    from stepdiv.toolkit.data.grading import Grade, grade
    from stepdiv.toolkit.data.verdicts import read_labels
    from stepdiv.toolkit.evaluation.evaluate import Evaluation, evaluate
    from stepdiv.toolkit.report.export import to_pandas
    from stepdiv.toolkit.report.review import Doubt, review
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
    "Doubt",
    "Evaluation",
    "Gate",
    "Grade",
    "Recording",
    "SequenceClassifier",
    "Span",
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
    "evaluate",
    "from_completion",
    "grade",
    "join",
    "linear_divergences",
    "linear_token_stats",
    "load",
    "load_estimator",
    "logprobs",
    "metrics",
    "pairwise_divergences",
    "plot",
    "read_labels",
    "record",
    "report",
    "review",
    "same_answer",
    "save",
    "save_estimator",
    "scan",
    "score",
    "self_certainty",
    "settled",
    "to_pandas",
    "token_stats",
    "vllm",
    "vote",
]
