"""The one way from traces to a confidence, and all that is checked on it."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from stepdiv.core.answers import NUMBER, answer_span
from stepdiv.core.trace import (
    STEP_CONFIDENCE,
    Floats,
    Trace,
    departures,
    has_logits,
    in_batches,
    usable,
)
from stepdiv.core.trace.request_settings import OF_THE_REQUEST
from stepdiv.toolkit.predict import provenance, rankings
from stepdiv.toolkit.predict.drift import Reservoir, drift_of


@dataclass
class Confidence:
    """
    A number for each trace, higher where its answer is more likely right.

    Attributes:
        name: For legends.
        account: Where the numbers came from, in a sentence or two.
        values: NaN for a trace that cannot be judged.
        is_probability: Whether a reliability curve of them means anything.
        accepted: A gate's decisions.
        steps: A step classifier's probability of each step, by the trace's position.
        first_error: The first step that it calls wrong, or −1, by the trace's position.
        gate: The gate that decided.
        log_odds: Those of `values`, from one of stepdiv's classifiers.
    """

    name: str
    account: str
    values: Floats
    is_probability: bool = False
    accepted: NDArray[np.bool_] | None = None
    steps: dict[int, Floats] = field(default_factory=dict)
    first_error: dict[int, int] = field(default_factory=dict)
    gate: Any = None
    log_odds: Floats | None = None


UNKNOWN_ANSWER = "with an answer of unknown log-probability"


def _answer_is_unknown(trace: Trace) -> bool:
    """
    Whether a token of its stated answer, its last number or its JSON has no log-probability.

    With none of those, any word may be the answer. No number can stand in for such a token, which
    may be less likely than any that is known.
    """
    text = trace.answer_text
    last_number = [number.span() for number in NUMBER.finditer(text)][-1:]
    places, fields = [*filter(None, [answer_span(text)]), *last_number], trace.fields()
    if not (places or fields):
        places = [word.span() for word in re.finditer(r"\w+", text)] or [(0, len(text))]
    if trace.answer and (at := text.rfind(trace.answer)) >= 0:  # as a grader of one's own found it
        places.append((at, at + len(trace.answer)))
    start = len(trace.text) - len(text)
    spans = [*fields.values(), *(trace.span(start + a, start + b) for a, b in places)]
    return any(span.n_tokens and np.isnan(span.logprob) for span in spans)


def why_unjudged(trace: Trace, signals: Iterable[str] = ()) -> str | None:
    """What keeps a trace from having a confidence that rests on these signals, if anything."""
    if not usable(trace):
        return "broken" if trace.broken else "cut off" if trace.cut_off else "empty"
    if trace.unscored_tool_calls:
        return "with an unscored tool call"
    if "logprob" in trace.tokens:
        unknown = np.isnan(trace.tokens["logprob"][trace.tokens["included"]])
        # A server may withhold a few. Logits give them all.
        if unknown.any() and (has_logits(trace) or unknown.mean() > 0.5):
            return "broken"
    if trace.cut_off:
        return "cut off"
    if not trace.answer_text.strip() and (trace.text or not trace.answer):
        return "empty"  # only whitespace, or thinking that never closes
    if np.isnan(trace.tokens.get("logprob", ())).any() and _answer_is_unknown(trace):
        return UNKNOWN_ANSWER
    for signal in signals:
        if signal == "sfc" and trace.sfc_missing:
            return "missing a signal"
        if signal == "compare" and not np.isfinite(trace.steps.get(departures.KL, 0.0)).all():
            return "missing a signal"
        if signal.startswith(STEP_CONFIDENCE) and np.isnan(trace.steps.get(signal, 0.0)).all():
            return "missing a signal"
    return None


def can_be_judged(trace: Trace) -> bool:
    return why_unjudged(trace) is None


def is_plain(source: Any) -> bool:
    """Whether it is a signal, with nothing fitted: a name, or a function of a trace."""
    return isinstance(source, str) or (callable(source) and not hasattr(source, "fit"))


def _gate_and_scorer(classifier: Any) -> tuple[Any, Any]:
    if isinstance(classifier, type):
        name = classifier.__name__
        raise ValueError(f"{name} is a class; pass a fitted one, such as {name}().fit(traces)")
    if hasattr(classifier, "check_settings") and hasattr(classifier, "predict"):  # one of ours
        check_is_fitted(classifier)
    gate = classifier if hasattr(classifier, "bound_") else None
    scorer = classifier if gate is None else gate.estimator_
    scorer = scorer.estimator if isinstance(scorer, FrozenEstimator) else scorer
    if not (scorer is None or is_plain(scorer) or hasattr(scorer, "predict_proba")):
        raise ValueError(f"a {type(scorer).__name__} is not a classifier, so it has no confidence")
    return gate, rankings.DEFAULT if scorer is None else scorer


def _reader_of(scorer: Any) -> Any:
    """The part of a grid search or a pipeline that takes the traces."""
    if isinstance(scorer, Pipeline):
        return _reader_of(scorer[0])
    return _reader_of(scorer.best_estimator_) if hasattr(scorer, "best_estimator_") else scorer


def signals_of(scorer: Any) -> list[str]:
    """Those that it was fitted on, of the signals that a trace may lack."""
    reader = _reader_of(scorer)
    columns = getattr(reader, "groups_", None) or getattr(reader, "features_", None) or ()
    uses_sfc = any(str(name).removeprefix("steps/").partition("/")[0] == "sfc" for name in columns)
    return [*getattr(reader, "signals_", ()), *(["sfc"] if uses_sfc else [])]


def score_name(classifier: Any) -> str:
    """What a column of its confidences is called."""
    scorer = _gate_and_scorer(classifier)[1]
    if is_plain(scorer):
        return "score"
    return "agreement" if getattr(scorer, "predicts_agreement", False) else "probability"


def _of_whole_traces(traces: list[Trace], scorer: Any) -> Confidence:
    if is_plain(scorer):
        name = scorer if isinstance(scorer, str) else "score"
        return Confidence(name, *rankings.plain_scores(scorer, traces))
    agrees = score_name(scorer) == "agreement"
    what = "that another sample would agree" if agrees else "of a right answer"
    account = (
        f"Confidence is the probability {what}, from a classifier that was fitted beforehand. If "
        "it was fitted on any of these problems, the figures flatter it."
    )
    result = Confidence("agreement" if agrees else "fitted model", account, np.zeros(0), not agrees)
    if hasattr(scorer, "_log_odds"):
        result.log_odds = scorer._log_odds(traces) if traces else np.zeros(0)
        result.values = expit(result.log_odds)
    elif traces:
        result.values = scorer.predict_proba(traces)[:, 1]
    if hasattr(scorer, "_of_steps"):
        steps, first_errors = scorer._of_steps(traces)
        result.steps, result.first_error = dict(enumerate(steps)), dict(enumerate(first_errors))
    return result


class Assessor:
    """Gives batches of traces their confidences, and then says whether they have drifted."""

    def __init__(self, classifier: Any = None) -> None:
        self._gate, self._scorer = _gate_and_scorer(classifier)
        self._fitted = _reader_of(self._scorer) if self._gate is None else self._gate
        self._signals = signals_of(self._scorer)
        self._sample, self._other_request, self.count = Reservoir(), "", 0

    def _check(self, traces: list[Trace]) -> None:
        if (seen := getattr(self._fitted, "provenance_", None)) is None:
            return
        provenance.check_kind(seen, traces)
        if self._fitted.check_settings:
            provenance.check_settings(seen, self._signals, traces, bound=self._gate is not None)
            names = [name for name in OF_THE_REQUEST if name in seen]
            if difference := provenance.first_difference(seen, traces, names):
                self._other_request = f"one {difference[1]}"

    def __call__(self, traces: Sequence[Trace]) -> Confidence:
        """The positions in the result count from the first trace of the first batch."""
        which = [i for i, trace in enumerate(traces) if not why_unjudged(trace, self._signals)]
        whole, places = [traces[i] for i in which], [self.count + i for i in which]
        try:
            self._check(whole)
            result = _of_whole_traces(whole, self._scorer)
        except provenance.UnfitTrace as error:
            raise type(error)(places[error.args[0]], error.args[1]) from None
        if getattr(self._fitted, "profile_", None):
            self._sample.add(whole)
        self.count += len(traces)

        def spread(values: Floats) -> Floats:
            filled = np.full(len(traces), np.nan)
            filled[which] = values
            return filled

        values = spread(result.values)
        return replace(
            result,
            values=values,
            log_odds=None if result.log_odds is None else spread(result.log_odds),
            accepted=None if self._gate is None else values >= self._gate.threshold_,
            steps={places[i]: steps for i, steps in result.steps.items()},
            first_error={places[i]: step for i, step in result.first_error.items()},
            gate=self._gate,
        )

    def warn_of_drift(self) -> None:
        """Of all the batches together, since one alone may be small or untypical."""
        profile = getattr(self._fitted, "profile_", {})
        if drift := self._other_request or drift_of(profile, self._sample):
            warnings.warn(
                f"These traces have drifted from those of the fit: {drift}. Probabilities and a "
                "gate's bound may not hold; fit again on traces like these.",
                UserWarning,
                stacklevel=4,
            )


def assess_batches(
    traces: Iterable[Trace], classifier: Any = None
) -> Iterator[tuple[list[Trace], Confidence]]:
    """For a run that need not fit in memory."""
    assessor = Assessor(classifier)
    batches: Iterable[list[Trace]] = in_batches(traces)
    if isinstance(classifier, str) and isinstance(traces, list):  # which only some may hold
        batches = [[trace for batch in batches for trace in batch]]
    for batch in batches:
        yield batch, assessor(batch)
    assessor.warn_of_drift()


def assess(traces: Iterable[Trace], classifier: Any = None) -> Confidence:
    """What `confidence` gives, with all else that the classifier says of the traces."""
    parts = [part for _, part in assess_batches(traces, classifier)] or [Assessor(classifier)([])]
    joined = replace(
        parts[0],
        steps={i: steps for part in parts for i, steps in part.steps.items()},
        first_error={i: step for part in parts for i, step in part.first_error.items()},
    )
    for name in ("values", "accepted", "log_odds"):
        if getattr(joined, name) is not None:
            setattr(joined, name, np.concatenate([getattr(part, name) for part in parts]))
    return joined


def confidence(traces: Iterable[Trace], classifier: Any = None) -> Floats:
    """
    A number for each trace, higher where its answer is more likely right.

    It is NaN for a trace that is empty, broken or cut off, that has an unscored tool call or an
    answer of unknown log-probability, or that has lost a signal which the classifier uses. Traces
    of another kind than the classifier's raise a ValueError, and traces that have drifted from
    those of its fit give a warning.

    The answer's log-probability is unknown if a server withheld that of a token of the stated
    answer, of the last number or of a value of JSON; or, with none of those, of any word. A trace
    is also broken if most of its log-probabilities are unknown.

    Args:
        traces: With or without labels.
        classifier: A fitted classifier or gate; the name of a signal, such as "mean entropy", of a
            confidence that the traces hold, or of a meta column; or a function of a trace. By
            default it is "numbers and worst token", which needs no fitting and is no probability.
            "numbers and answer", which older gates rest on, sums the same tokens and those of an
            answer that is stated in words, and adds a tenth of the mean log-probability.
    """
    return assess(traces, classifier).values


def probabilities(traces: Iterable[Trace], classifier: Any) -> Floats:
    """As `predict_proba` gives them: a trace that cannot be judged is taken to be wrong."""
    right = np.nan_to_num(confidence(traces, classifier))
    return np.column_stack([1 - right, right])
