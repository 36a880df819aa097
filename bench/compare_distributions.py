"""
What each step distribution's divergences add, on folders that step_distributions.py has made.

    python bench/compare_distributions.py FOLDER ... > results.json

Each is added to the same features without any divergence. Figures are from 3 repeats of 5 folds,
with 95% bootstrap intervals over problems. A gain's interval is paired.
"""

import json
import sys
from pathlib import Path

import numpy as np

import stepdiv
from stepdiv.core.trace.bootstrap import bootstrap
from stepdiv.metrics.answer_metrics import auroc_of_rows
from stepdiv.toolkit.predict.confidence import can_be_judged
from stepdiv.toolkit.predict.evaluation.cross_validation import CrossValidation
from stepdiv.toolkit.predict.step_features import USUAL

OF_TRACES = ["length", "tokens", "steps", "numbers", "results", "answer_span", "options"]
OF_STEPS = [
    name for name in USUAL if not any(x in name for x in ("js", "answer", "top_k", "surpr"))
]
KINDS = {"mean": "", **{x: f"{x}/" for x in ("sorted", "histogram", "not_taken", "candidates")}}


def rounded(interval):
    return np.round(interval, 3).tolist()


def compared(traces):
    validation = CrossValidation(traces, repeats=3)

    def auroc_with(columns):
        classifier = stepdiv.CorrectnessClassifier(groups=OF_TRACES + columns)
        return auroc_of_rows(
            validation.right, [x.values for x in validation.of_classifier(classifier)]
        )

    def f1_with(columns):
        repeats = validation.of_classifier(stepdiv.StepClassifier(features=OF_STEPS + columns))
        guesses = np.array([[x.first_error[i] for i in range(len(traces))] for x in repeats])
        found = validation.first_error_metrics(guesses)
        return rounded([found.f1, *found.f1_interval])

    without, by_step = auroc_with([]), validation.first_errors is not None
    length = auroc_of_rows(validation.right, [-np.array([trace.n_tokens for trace in traces])])
    rows = {"traces": len(traces), "right": int(validation.right.sum())}
    rows["length"] = {"auroc": rounded(bootstrap(length, validation.problems))}
    rows["none"] = {"auroc": rounded(bootstrap(without, validation.problems))}
    rows["none"] |= {"first error F1": f1_with([])} if by_step else {}
    for name, prefix in KINDS.items():
        columns = [f"{table}/{prefix}hellinger" for table in ("csd", "sfc")]
        own, js = auroc_with(columns), np.concatenate([t.csd[f"{prefix}js"] for t in traces])
        gain = bootstrap(lambda x, own=own: own(x) - without(x), validation.problems)
        rows[name] = {"median JS": round(float(np.nanmedian(js)), 3), "gain": rounded(gain)}
        if by_step:
            rows[name]["first error F1"] = f1_with([*columns, f"csd_before/{prefix}hellinger"])
    return rows


if __name__ == "__main__":
    found = {}
    for folder in map(Path, sys.argv[1:]):
        traces = [stepdiv.load(path)[0] for path in sorted(folder.glob("*.safetensors"))]
        found[folder.name] = compared(
            [t for t in traces if t.label is not None and can_be_judged(t)]
        )
    print(json.dumps(found, indent=1))
