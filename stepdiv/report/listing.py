"""What the page knows of each trace: a row of the list, and the detail that a click opens."""

import hashlib
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stepdiv.core.trace import (
    STEP_CONFIDENCE,
    Floats,
    Span,
    Trace,
    departures,
    extra_measures,
    has_logits,
    marked_step,
    offsets,
    pieces_of,
    spelled_out,
    step_confidences,
    uncertainty,
)
from stepdiv.core.trace.signals import compared_columns, extra_stats, is_probability
from stepdiv.report.confidence_text import confidence_texts
from stepdiv.report.step_charts import DIVERGENCES, TABLE_NAMES, curve
from stepdiv.toolkit.files.export import HEADLINE_STATS
from stepdiv.toolkit.files.questions import question_and_chat
from stepdiv.toolkit.files.verdicts import trace_id, version_1_id
from stepdiv.toolkit.predict.confidence import Confidence, why_unjudged
from stepdiv.toolkit.predict.grouping import samples_by_question
from stepdiv.toolkit.predict.review import doubtful_span, least_confident
from stepdiv.toolkit.predict.voting import vote

_NOT_LISTED = ("row_checksum", "question")
_SHARE_TO_REVIEW = 0.05


def _rounded(values: Any, digits: int) -> Any:
    """As lists for JSON, which has no NaN or infinity."""
    numbers = np.asarray(values, np.float64)
    return [x if math.isfinite(x) else None for x in numbers.round(digits).tolist()]


def _kls(values: Iterable[float]) -> list[float | str]:
    """JSON has no NaN or infinity, so they go as the text that JavaScript reads as them."""
    return [float(f"{x:.4g}") if math.isfinite(x) else json.dumps(float(x)) for x in values]


def _step_cells(name: str, values: Floats) -> Sequence[float | str | None]:
    if name.startswith(departures.PREFIX):
        return _kls(values)
    if name.startswith(STEP_CONFIDENCE):  # where the tiny ones matter most
        return [float(f"{x:.6g}") if math.isfinite(x) else None for x in values]
    return _rounded(values, 3)


def _cell(value: Any) -> Any:
    """A number that JavaScript holds exactly, text, or None."""
    value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or (type(value) is int and abs(value) < 2**53):
        return value
    as_text = (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    )
    return spelled_out(as_text)


def _has_broken_kl(trace: Trace) -> bool:
    return departures.is_compared(trace) and bool(np.isnan(trace.steps[departures.KL]).any())


def _flags(trace: Trace) -> list[str]:
    reason = why_unjudged(trace)
    flags = {
        "broken": reason == "broken" or _has_broken_kl(trace),
        "empty": reason == "empty",
        "cut off": trace.cut_off,
        "SFC missing": trace.sfc_missing,
    }
    return [name for name, raised in flags.items() if raised]


def _votes(traces: Sequence[Trace]) -> list[dict[str, Any]]:
    """For each problem with several samples: their positions, and their answers' shares."""
    return [
        {
            "samples": own,
            "shares": [[_cell(x), p] for x, p in vote(traces[i] for i in own).shares.items()],
        }
        for own in samples_by_question(traces)
        if own[1:]
    ]


def _compared_fields(traces: Sequence[Trace]) -> dict[str, list[float | str | None]]:
    figures = [departures.comparison_of(t) if departures.is_compared(t) else None for t in traces]
    return {
        "KL": [_kls([x.kl])[0] if x else None for x in figures],
        "same top": [_rounded([x.same_top], 4)[0] if x else None for x in figures],
    }


def _to_review(traces: Sequence[Trace], confidence: Confidence) -> list[int]:
    if confidence.accepted is not None:
        return np.flatnonzero(~confidence.accepted).tolist()
    cut_off = [trace.cut_off for trace in traces]
    return least_confident(confidence.values, cut_off, _SHARE_TO_REVIEW).tolist()


def identities(traces: Sequence[Trace], title: str) -> dict[str, Any]:
    """
    The names under which a browser keeps verdicts.

    A report is known by its title and its traces, so it is the same one when it is written again
    with other labels, splits or confidences.
    """
    ids = [trace_id(trace) for trace in traces]
    checksum = hashlib.sha256(json.dumps([title, sorted(ids)]).encode()).hexdigest()[:16]
    return {"report": checksum, "ids": ids, "version1Ids": [*map(version_1_id, traces)]}


def columns(traces: Sequence[Trace], confidence: Confidence | None) -> dict[str, Any]:
    """
    The list, as columns. `fields` and `meta` can be sorted and filtered by.

    With no confidence the traces are taken as texts, and not as answers.
    """
    fields: dict[str, Any] = {
        "problem" if confidence else "id": [_cell(trace.group) for trace in traces],
        "sample": [_cell(trace.sample) for trace in traces],
    }
    if any(map(departures.is_compared, traces)):
        fields |= _compared_fields(traces)
    if confidence:
        fields |= {
            "answer": [_cell(trace.answer) for trace in traces],
            "label": [None if t.label is None else "right" if t.label else "wrong" for t in traces],
            "confidence": [_cell(value) for value in confidence.values],
        }
    fields |= {
        "steps": [trace.n_steps for trace in traces],
        "tokens": [trace.n_tokens for trace in traces],
        "flags": [", ".join(_flags(trace)) or None for trace in traces],
    }
    if confidence and confidence.accepted is not None:
        fields["gate"] = ["accepted" if each else "rejected" for each in confidence.accepted]
    names = dict.fromkeys(key for trace in traces for key in trace.meta if key not in _NOT_LISTED)
    stored = {name.removeprefix(STEP_CONFIDENCE) for t in traces for name in step_confidences(t)}
    asked = [question_and_chat(trace) for trace in traces]
    return {
        "rankings": [STEP_CONFIDENCE + x for x in sorted(stored) if not is_probability(traces, x)],
        "fields": list(fields.items()),
        "confidenceTexts": confidence_texts(confidence) if confidence else [],
        "toReview": _to_review(traces, confidence) if confidence else [],
        "votes": _votes(traces) if confidence else [],
        "meta": [[_cell(str(key)), [_cell(t.meta.get(key)) for t in traces]] for key in names],
        "texts": [spelled_out(trace.text) for trace in traces],
        "questions": [spelled_out(question) for question, _ in asked],
        "chats": [spelled_out(chat) for _, chat in asked],
    }


def _suspect(trace: Trace, first_error: int | None) -> dict[str, Any] | None:
    step, name = marked_step(trace)
    if departures.is_compared(trace):
        why = "its KL is NaN" if _has_broken_kl(trace) else "highest mean KL"
        return None if step is None else {"step": step, "why": why}
    if first_error is not None:
        why = "the first step that the classifier calls wrong"
        return {"step": first_error, "why": why} if first_error >= 0 else None
    if step is None:
        return None
    values = uncertainty(trace.steps)[1]
    why = f"its {name} is NaN" if np.isnan(values[step]) else f"highest mean {name}"
    return {"step": step, "why": why}


def shown_steps(trace: Trace) -> list[str]:
    """The step columns that the page can draw."""
    if not has_logits(trace):
        between = [name.replace("/", "/top_k/") for name in DIVERGENCES]
        return ["top_k_entropy", "logprob", "top_k_mass", *step_confidences(trace), *between]
    scalars = [*HEADLINE_STATS, *extra_stats(trace), *step_confidences(trace)]
    if departures.is_compared(trace):
        first = [departures.KL, departures.SAME_TOP]
        return [*dict.fromkeys([*first, *compared_columns(trace), *scalars])]
    extra = [f"{table}/{name}" for table in TABLE_NAMES for name in extra_measures(trace)]
    return [*scalars, *DIVERGENCES, *extra]


def detail(trace: Trace, position: int, confidence: Confidence | None) -> dict[str, Any]:
    pieces = pieces_of(trace)
    curves = {name: curve(trace, name) for name in shown_steps(trace)}
    if confidence and position in confidence.steps:
        curves[f"{STEP_CONFIDENCE}classifier"] = confidence.steps[position]
    starts = offsets(trace)[np.cumsum([0, *pieces.tokens])[:-1]]

    def among_pieces(span: Span) -> list[int]:
        return [
            int(starts.searchsorted(span.start, "right")) - 1,
            int(starts.searchsorted(span.end)),
        ]

    compared = departures.is_compared(trace)
    doubtful = doubtful_span(trace)[0] if confidence and not compared else None
    fields = trace.fields() if confidence and trace.tokens else {}
    return {
        "doubtful": doubtful and among_pieces(doubtful),
        "fields": [
            [_cell(path), _cell(x.text), _cell(x.probability), among_pieces(x)]
            for path, x in fields.items()
        ],
        "prompt": "" if trace.prompt in question_and_chat(trace) else spelled_out(trace.prompt),
        "pieces": pieces.text,
        "measure": pieces.measure,
        "shade": _kls(pieces.shade) if compared else _rounded(pieces.shade, 2),
        "others": {i: [other, pieces.instead(i)] for i, other in pieces.others.items()},
        "logprob": _rounded(pieces.logprob, 2),
        "merged": {i: count for i, count in enumerate(pieces.tokens) if count > 1},
        "excluded": [i for i, included in enumerate(pieces.included) if not included],
        "starts": np.searchsorted(pieces.step, np.arange(trace.n_steps + 1)).tolist(),
        "thinking": np.flatnonzero(trace.steps.get("thinking", ())).tolist(),
        "curves": {name: _step_cells(name, x) for name, x in curves.items() if len(x)},
        "suspect": _suspect(trace, confidence.first_error.get(position) if confidence else None),
    }
