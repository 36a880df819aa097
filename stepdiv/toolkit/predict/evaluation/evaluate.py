"""Cross-validates classifiers beside the baselines."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stepdiv.core.ops import MEASURES
from stepdiv.core.trace import Trace, as_traces, extra_measures, has_logits, uncertainty
from stepdiv.toolkit.predict.confidence import Confidence
from stepdiv.toolkit.predict.evaluation.cross_validation import (
    CrossValidation,
    FirstErrorMetrics,
    Metrics,
)
from stepdiv.toolkit.predict.evaluation.result_tables import Table
from stepdiv.toolkit.predict.labels import Learnable
from stepdiv.toolkit.predict.rankings import BASELINES, signal_names
from stepdiv.toolkit.predict.registry import RESPONSE_CLASSIFIERS, make_classifier
from stepdiv.toolkit.predict.selection_bias import for_measuring


@dataclass(frozen=True, repr=False)
class Evaluation:
    """
    What `evaluate` found. It prints as tables.

    Attributes:
        traces, problems, right: How many traces, problems and right answers were used.
        scores: The metrics of each baseline, signal and classifier, by name: `auroc`, with a 95%
            bootstrap interval over problems in `auroc_interval`; `pr_auc` and `f1`, for finding
            right answers; `ece`, the expected calibration error; `fpr_at_90_recall`, the share of
            right answers that are flagged when 90% of wrong ones are; `coverage_at_risk`, the most
            that can be accepted at `risk`; and `missing`, the traces that had no confidence.
        risk: The risk that `coverage_at_risk` is for.
        first_error: The metrics of each guess at the first wrong step, where that is labelled.
        by: For each column of `by`, and each of its values, the evaluation of those traces.
        divergences: With `divergence_table`, the metrics by divergence and then by classifier.
    """

    traces: int
    problems: int
    right: int
    scores: dict[str, Metrics]
    risk: float
    first_error: dict[str, FirstErrorMetrics] = field(default_factory=dict)
    by: dict[str, dict[str, "Evaluation"]] = field(default_factory=dict)
    divergences: dict[str, dict[str, Metrics]] = field(default_factory=dict)

    def _table(self, title: str = "", note: str = "") -> Table:
        title += f"{self.traces} traces of {self.problems} problems, {self.right} right"
        rows = [
            {"confidence": f"{name} ({x.missing} missing)" if x.missing else name}
            | {"AUROC (95%)": (x.auroc, *x.auroc_interval), "PR": x.pr_auc, "F1": x.f1}
            | {"ECE": x.ece, "FPR": x.fpr_at_90_recall, "cover": x.coverage_at_risk}
            for name, x in self.scores.items()
        ]
        return Table(title, rows, note)

    def __repr__(self) -> str:
        note = (
            "PR (its area) and F1 are for finding right answers. FPR is the share of right answers"
            "\nflagged when 90% of wrong ones are. cover is the most that can be accepted at "
            f"{self.risk:.0%} risk."
            "\nECE is the mean gap between probability and accuracy. For it and for F1, a signal"
            "\nthat is no probability is calibrated on the other folds."
        )
        tables = [self._table(note=note)]
        for column, parts in self.by.items():
            tables += [part._table(f"{column} = {value}: ") for value, part in parts.items()]
        rows = [
            {"guess": name, "F1 (95%)": (x.f1, *x.f1_interval)}
            | {"flawed": x.accuracy_on_flawed, "clean": x.accuracy_on_clean}
            for name, x in self.first_error.items()
        ]
        tables.append(Table("The first wrong step", rows))
        for metric in ("auroc", "f1"):
            rows = [
                {"divergence": column} | {name: getattr(x, metric) for name, x in row.items()}
                for column, row in self.divergences.items()
            ]
            tables.append(Table(f"{metric.upper()} from one divergence alone", rows))
        return "\n".join(str(table) for table in tables if table.rows)


def _first_errors(
    validation: CrossValidation, scores: Mapping[str, list[Confidence]]
) -> dict[str, FirstErrorMetrics]:
    traces, truth = validation.traces, validation.first_errors
    if truth is None or len(set(truth < 0)) < 2:
        return {}
    guesses = {
        name: np.array([[each.first_error[i] for i in range(len(traces))] for each in repeats])
        for name, repeats in scores.items()
        if repeats[0].first_error
    }
    # The baselines flag half of the solutions, which needs no label.
    measure, doubts = uncertainty(traces[0].steps)[0], [uncertainty(t.steps)[1] for t in traces]
    for name, values, step in (
        (
            f"the step of highest {measure}",
            [-np.nanmax(x) for x in doubts],
            [*map(np.nanargmax, doubts)],
        ),
        ("step 1 of the longer solutions", scores["length"][0].values, 1),
    ):
        guesses[name] = np.where(np.array(values) < np.median(values), step, -1)[None]
    return {name: validation.first_error_metrics(each) for name, each in guesses.items()}


def meta_column(traces: Sequence[Trace], column: str) -> str:
    """Its name as the traces spell it."""
    known = list(dict.fromkeys(key for trace in traces for key in trace.meta))
    if not (alike := [key for key in known if key.casefold() == column.casefold()]):
        raise ValueError(f"no trace has {column!r} in its meta; they have {sorted(known)}")
    return column if column in known else alike[0]


def _parts(traces: Sequence[Trace], column: str) -> dict[str, Any]:
    column = meta_column(traces, column)
    values = (trace.meta.get(column) for trace in traces)
    names = np.array([x if isinstance(x, str) else json.dumps(x, default=str) for x in values])
    return {name: names == name for name in sorted(set(names.tolist()))}


def _listed(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def evaluate(
    traces: Iterable[Trace],
    *,
    classifiers: str | Sequence[str] | Mapping[str, Any] | None = None,
    features: Sequence[str] | None = None,
    by: str | Sequence[str] | None = None,
    risk: float = 0.1,
    folds: int = 5,
    repeats: int = 1,
    seed: int = 0,
    divergence_table: bool = False,
    on_progress: Callable[[int, int], object] | None = None,
    check_settings: bool = True,
) -> Evaluation:
    """
    How well classifiers and single signals, such as length, tell right answers from wrong ones.

    Args:
        traces: Those that are unlabelled or cannot be judged are left out, with a warning.
        classifiers: Of "logistic", "svm", "forest", "xgboost", "mlp", "gru", "lstm" and "steps";
            or your own, by name. By default "logistic" and, without `features`, "steps".
        features: The feature groups, or for the last four the step columns, of named classifiers.
        by: Meta columns, for each value of which the metrics are also given.
        risk: The share of wrong answers that `coverage_at_risk` allows.
        folds: How many. Each holds whole problems.
        repeats: How many times the folds are drawn.
        seed: Of the first folds.
        divergence_table: Whether to fit each named classifier on each CSD and SFC measure alone.
        on_progress: Is told how many classifiers have been cross-validated, and of how many.
        check_settings: Whether named classifiers refuse a mixture of models or step rules.
    """
    if not 0 <= risk <= 1:
        raise ValueError(f"risk must be from 0 to 1, got {risk}")
    used = for_measuring(list(Learnable(as_traces(traces))))
    validation = CrossValidation(used, folds, repeats, seed)
    parts = {column: _parts(used, column) for column in _listed(by)}
    signals = signal_names(used)
    if isinstance(classifiers, Mapping):
        named, chosen = [], dict(classifiers)
        if features or chosen.keys() & set(signals):
            raise ValueError(f"your own classifiers take no features=, nor a name of {[*signals]}")
    else:
        named = _listed(classifiers)
        chosen = {
            f"{name} classifier".replace("steps", "worst step's"): make_classifier(
                name, features, None, check_settings
            )
            for name in named or ["logistic"] + ["steps"] * (not features)
        }
    has_sfc = all(trace.sfc and not trace.sfc_missing for trace in used)
    tables = (["csd", "sfc"] if has_sfc else ["csd"]) if divergence_table else []
    if tables and not used[0].csd:
        raise ValueError(
            "a divergence table needs logits, or a server's top_logprobs; these traces have only "
            "the drawn tokens' log-probabilities"
        )
    of = "" if has_logits(used[0]) else "top_k/"
    extra = [x for x in extra_measures(used[0]) if all(x in trace.csd for trace in used)]
    columns = [f"{table}/{of}{measure}" for table in tables for measure in (*MEASURES, *extra)]
    kinds = named or RESPONSE_CLASSIFIERS
    jobs: dict[Any, Any] = {
        (x, kind): make_classifier(kind, [x], None, check_settings)
        for x in columns
        for kind in kinds
    }

    scores = {name: validation.of_signal(name) for name in signals}
    found: dict[Any, list[Confidence]] = {}
    for name, classifier in (chosen | jobs).items():
        found[name] = validation.of_classifier(classifier)
        if on_progress:
            on_progress(len(found), len(chosen | jobs))
    scores |= {name: found[name] for name in chosen}

    def among(rows: Any, names: Iterable[str]) -> Evaluation:
        metrics = {name: validation.metrics(scores[name], risk, rows) for name in names}
        right, problems = validation.right[rows], len(set(validation.problems[rows]))
        return Evaluation(len(right), problems, int(right.sum()), metrics, risk)

    return replace(
        among(np.ones(len(used), bool), scores),
        first_error=_first_errors(validation, scores),
        by={
            column: {
                value: among(rows, [*(x for x in BASELINES if x in signals), *chosen])
                for value, rows in own.items()
            }
            for column, own in parts.items()
        },
        divergences={
            x: {kind: validation.metrics(found[x, kind], risk) for kind in kinds} for x in columns
        },
    )
