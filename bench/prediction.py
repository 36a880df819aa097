"""
What each signal and each classifier is worth, on a run made with both probes.

    python bench/prediction.py RUN [OTHER_RUN] > results.json

Every figure is an AUROC with a 95% interval, from 5 repeats of 5 folds. With OTHER_RUN, the
classifiers are also fitted on all of RUN and tested there.
"""

import json
import sys
import warnings

import numpy as np

import stepdiv
from stepdiv.core.trace.bootstrap import resample
from stepdiv.metrics.answer_metrics import auroc_of_rows, group_keys
from stepdiv.toolkit.predict.evaluation.cross_validation import CrossValidation
from stepdiv.toolkit.predict.labels import Learnable
from stepdiv.toolkit.predict.rankings import signal_names
from stepdiv.toolkit.predict.registry import make_classifier

SCALARS = ["length", "tokens", "steps", "numbers", "results", "answer_span", "options"]
LOGITS = [*SCALARS, "csd", "sfc", "focused"]
GROUPS = {
    "CSD and SFC alone": ["csd", "sfc"],
    "CSD on numbers alone": ["focused"],
    "answer probe alone": ["answer", "answer_drift"],
    "hidden states alone": ["hidden"],
    "logits, no divergence": SCALARS,
    "logits, no token class": [*SCALARS, "csd", "sfc"],
    "logits": LOGITS,
    "logits and answer probe": [*LOGITS, "answer", "answer_drift"],
    "everything, no divergence": [*SCALARS, "answer", "hidden"],
    "everything": [*LOGITS, "answer", "answer_drift", "hidden"],
}
GAINS = {
    "CSD and SFC, over the other logit features": (
        "logits, no token class",
        "logits, no divergence",
    ),
    "CSD on numbers, over those": ("logits", "logits, no token class"),
    "all divergences, over everything else": ("everything", "everything, no divergence"),
}
OTHER_CLASSIFIERS = ["svm", "forest", "xgboost", "mlp", "gru", "lstm", "steps"]


def with_interval(value: float, drawn: np.ndarray) -> list[float]:
    return np.round([value, *np.nanquantile(drawn, [0.025, 0.975])], 3).tolist()


def cross_validated(traces: list[stepdiv.Trace]) -> dict:
    validation, once = CrossValidation(traces, repeats=5), CrossValidation(traces)
    scores = {name: validation.of_signal(name) for name in signal_names(traces)}
    for name, groups in GROUPS.items():
        scores[name] = validation.of_classifier(stepdiv.CorrectnessClassifier(groups=groups))
    for name in OTHER_CLASSIFIERS:
        scores[f"{name}, one repeat"] = once.of_classifier(make_classifier(name))
    summaries = {name: validation.metrics(each, risk=0.1) for name, each in scores.items()}
    problems = group_keys(validation.problems.tolist())
    drawn = {
        name: resample(auroc_of_rows(validation.right, [x.values for x in repeats]), problems)
        for name, repeats in scores.items()
    }
    auroc = {name: summary.auroc for name, summary in summaries.items()}
    return {
        "auroc": {name: with_interval(auroc[name], drawn[name]) for name in scores},
        "gain": {
            n: with_interval(auroc[a] - auroc[b], drawn[a] - drawn[b])
            for n, (a, b) in GAINS.items()
        },
        "ece": {name: round(summaries[name].ece, 3) for name in ("logits", "everything")},
    }


def held_out(seen: list[stepdiv.Trace], unseen: list[stepdiv.Trace]) -> dict:
    right = np.array([trace.label for trace in unseen])
    scores = {name: stepdiv.confidence(unseen, name) for name in signal_names(unseen)}
    for name in ("logits, no token class", "logits", "everything"):
        scores[name] = (
            stepdiv.CorrectnessClassifier(groups=GROUPS[name]).fit(seen).decision_function(unseen)
        )
    gates = {}
    for risk in (0.1, 0.3, 0.5):
        with warnings.catch_warnings(action="ignore"):
            accepted = stepdiv.Gate(risk=risk).fit(seen).predict(unseen)
        gates[risk] = {"accepted": int(accepted.sum()), "wrong": int((accepted & ~right).sum())}
    auroc = {
        name: np.round(
            [stepdiv.metrics.auroc(right, x), *stepdiv.metrics.auroc_interval(right, x)], 3
        ).tolist()
        for name, x in scores.items()
    }
    return {"traces": len(right), "right": int(right.sum()), "auroc": auroc, "gate at risk": gates}


if __name__ == "__main__":
    first, *other = (list(Learnable(stepdiv.load(run))) for run in sys.argv[1:])
    results = {"traces": len(first), "right": sum(t.label for t in first)} | cross_validated(first)
    if other:
        results["held out"] = held_out(first, other[0])
    print(json.dumps(results, indent=1))
