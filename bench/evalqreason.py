"""
EvalQReason's tables for one run, with the baselines that they must beat.

    python bench/evalqreason.py RUN > results.json

The tables are those of `stepdiv evaluate RUN --divergence-table`, in 5 folds. What the divergences
add is from 5 repeats of 5 folds, with paired 95% intervals. It takes about a quarter of an hour.
"""

import json
import sys
from dataclasses import replace

import numpy as np
from prediction import SCALARS, with_interval

import stepdiv
from stepdiv.core.trace.bootstrap import resample
from stepdiv.metrics.answer_metrics import auroc_of_rows
from stepdiv.toolkit.predict.evaluation.cross_validation import CrossValidation, Metrics

DIVERGENCES = ["csd", "sfc"]
GROUPS = {
    "classifier on length": ["length"],
    "on CSD and SFC": DIVERGENCES,
    "on length, CSD and SFC": ["length", *DIVERGENCES],
    "on all but CSD and SFC": SCALARS,
    "default classifier": None,
}
GAINS = {
    "CSD and SFC, against length": ("on CSD and SFC", "length"),
    "CSD and SFC, added to length": ("on length, CSD and SFC", "classifier on length"),
    "CSD and SFC, added to all else": ("default classifier", "on all but CSD and SFC"),
    "default classifier, against length": ("default classifier", "length"),
    "default confidence, against length": ("default confidence", "length"),
}


def rounded(metrics: Metrics) -> dict:
    auroc = np.round([metrics.auroc, *metrics.auroc_interval], 3).tolist()
    return {"auroc": auroc, "f1": round(metrics.f1, 3)}


def measured(traces: list[stepdiv.Trace]) -> dict:
    validation = CrossValidation(traces, repeats=5)
    signals = {"length": "length", "mean entropy": "mean entropy", "default confidence": None}
    confidences = {name: validation.of_signal(signal) for name, signal in signals.items()}
    for name, groups in GROUPS.items():
        confidences[name] = validation.of_classifier(stepdiv.CorrectnessClassifier(groups=groups))
    metrics = {name: validation.metrics(x, risk=0.1) for name, x in confidences.items()}
    drawn = {
        name: resample(
            auroc_of_rows(validation.right, [x.values for x in repeats]), validation.problems
        )
        for name, repeats in confidences.items()
    }
    table = stepdiv.evaluate(traces, divergence_table=True).divergences
    right = int(validation.right.sum())
    return {
        "traces": len(traces),
        "right": right,
        "f1 of always saying right": round(2 * right / (right + len(traces)), 3),
        "confidences": {name: rounded(x) for name, x in metrics.items()},
        "gain": {
            name: with_interval(metrics[a].auroc - metrics[b].auroc, drawn[a] - drawn[b])
            for name, (a, b) in GAINS.items()
        },
        "one divergence": {
            column: {kind: rounded(x) for kind, x in row.items()} for column, row in table.items()
        },
    }


if __name__ == "__main__":
    run = stepdiv.load(sys.argv[1])
    graded = [trace for trace in run if trace.label is not None]
    results = {
        "responses": len(run),
        "cut off": sum(trace.cut_off for trace in run),
        "undecided": len(run) - len(graded),
        "median tokens": np.median([len(trace.token_ids) for trace in run]),
        "median steps": np.median([trace.n_steps for trace in run]),
        "finished": measured([trace for trace in graded if not trace.cut_off]),
        # stepdiv judges no response that is cut off, so here they pass for finished.
        "with cut-offs": measured([replace(trace, finish_reason="stop") for trace in graded]),
    }
    print(json.dumps(results, indent=1))
