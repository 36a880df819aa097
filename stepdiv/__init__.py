"""stepdiv watches a language model reason and says, step by step, how far to trust it."""

import importlib
from typing import TYPE_CHECKING, Any

from stepdiv._version import __version__
from stepdiv.core.ops.divergence import divergences, pairwise_divergences
from stepdiv.core.ops.linear import linear_divergences, linear_logprobs, linear_token_stats
from stepdiv.core.ops.results import Divergences, TokenStats
from stepdiv.core.ops.stats import entropy, logprobs, self_certainty, token_stats
from stepdiv.core.trace.comparison import Comparison
from stepdiv.core.trace.joining import join
from stepdiv.core.trace.spans import Span
from stepdiv.core.trace.storage import load, save, scan
from stepdiv.core.trace.trace import Trace
from stepdiv.core.tracking.callbacks import STOP, Step
from stepdiv.core.tracking.tracker import Tracker
from stepdiv.hosts.completions import from_completion
from stepdiv.hosts.watching import watch

# These need transformers or scikit-learn, which take seconds to import.
_LAZY = {
    "ConfidenceCut": "hosts.cutting",
    "CorrectnessClassifier": "toolkit.predict.correctness_classifier",
    "Evaluation": "toolkit.predict.evaluation.evaluate",
    "Gate": "toolkit.predict.gate",
    "Grade": "core.answers.grading",
    "Recording": "hosts.recording",
    "SequenceClassifier": "toolkit.predict.sequence_classifier",
    "StepClassifier": "toolkit.predict.step_classifier",
    "StepDivProcessor": "hosts.processor",
    "TraceFeatures": "toolkit.predict.features",
    "confidence": "toolkit.predict.confidence",
    "compare": "core.scoring.compare",
    "save_reference": "core.scoring.compare",
    "evaluate": "toolkit.predict.evaluation.evaluate",
    "grade": "core.answers.grading",
    "load_estimator": "toolkit.predict.persistence",
    "record": "hosts.recording",
    "same_answer": "core.answers.equivalence",
    "save_estimator": "toolkit.predict.persistence",
    "score": "core.scoring.score",
    "settled": "toolkit.predict.voting",
    "review": "toolkit.predict.review",
    "Doubt": "toolkit.predict.review",
    "read_labels": "toolkit.predict.selection_bias",
    "to_pandas": "toolkit.files.export",
    "vote": "toolkit.predict.voting",
}
_MODULES = ("estimators", "metrics", "plot", "report", "vllm")

if TYPE_CHECKING:
    from stepdiv import estimators, metrics, plot, report, vllm
    from stepdiv.core.answers.equivalence import same_answer
    from stepdiv.core.answers.grading import Grade, grade
    from stepdiv.core.scoring.compare import compare, save_reference
    from stepdiv.core.scoring.score import score
    from stepdiv.hosts.cutting import ConfidenceCut
    from stepdiv.hosts.processor import StepDivProcessor
    from stepdiv.hosts.recording import Recording, record
    from stepdiv.toolkit.files.export import to_pandas
    from stepdiv.toolkit.predict.confidence import confidence
    from stepdiv.toolkit.predict.correctness_classifier import CorrectnessClassifier
    from stepdiv.toolkit.predict.evaluation.evaluate import Evaluation, evaluate
    from stepdiv.toolkit.predict.features import TraceFeatures
    from stepdiv.toolkit.predict.gate import Gate
    from stepdiv.toolkit.predict.persistence import load_estimator, save_estimator
    from stepdiv.toolkit.predict.review import Doubt, review
    from stepdiv.toolkit.predict.selection_bias import read_labels
    from stepdiv.toolkit.predict.sequence_classifier import SequenceClassifier
    from stepdiv.toolkit.predict.step_classifier import StepClassifier
    from stepdiv.toolkit.predict.voting import settled, vote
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
    "STOP",
    "Comparison",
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
    "compare",
    "confidence",
    "divergences",
    "entropy",
    "estimators",
    "evaluate",
    "from_completion",
    "grade",
    "join",
    "linear_divergences",
    "linear_logprobs",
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
    "save_reference",
    "scan",
    "score",
    "self_certainty",
    "settled",
    "to_pandas",
    "token_stats",
    "vllm",
    "vote",
    "watch",
]
