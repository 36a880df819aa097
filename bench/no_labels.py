"""
What a fit on agreement is worth, on a labelled run with several samples of each problem.

    python bench/no_labels.py RUN > results.json

Each trace is judged in 5 folds by problem. Calibration is tried on 200 random sets of 50 labels,
each time against the traces of all the other problems.
"""

import json
import sys

import numpy as np
from scipy.special import expit

import stepdiv
from stepdiv import metrics
from stepdiv.metrics.answer_metrics import auroc_with_interval
from stepdiv.toolkit.predict import fitting
from stepdiv.toolkit.predict.evaluation.cross_validation import CrossValidation
from stepdiv.toolkit.predict.labels import out_of_fold

traces = stepdiv.load(sys.argv[1])
validation, random = CrossValidation(traces), np.random.default_rng(0)
right, problems = validation.right, validation.problems


def log_odds(labels):
    def predict(train, test):
        model = stepdiv.CorrectnessClassifier(labels=labels).fit([traces[i] for i in train])
        return model.decision_function([traces[i] for i in test])

    return out_of_fold(predict, validation.splits[0], len(traces))


def ece_after_calibration(scores):
    some = random.choice(len(scores), 50, replace=False)
    rest = ~np.isin(problems, problems[some])
    correction = fitting.fit_correction(scores[some], right[some])
    return metrics.ece(right[rest], expit(fitting.calibrated(correction, scores[rest])))


signals = ("mean log-probability", "length", "numbers and answer")
scores = {name: stepdiv.confidence(traces, name) for name in signals}
scores |= {"agreement": log_odds("agreement"), "labels": log_odds(None)}
errors = [ece_after_calibration(scores["agreement"]) for _ in range(200)]
found = {
    "auroc": {name: auroc_with_interval(right, x, problems) for name, x in scores.items()},
    "ece": {name: metrics.ece(right, expit(scores[name])) for name in ("agreement", "labels")},
    "ece after 50 labels": {
        "mean": np.mean(errors),
        "5%, 50%, 95%": np.quantile(errors, [0.05, 0.5, 0.95]).tolist(),
        "share under 0.06": np.mean(np.less(errors, 0.06)),
    },
}
print(json.dumps(json.loads(json.dumps(found), parse_float=lambda x: round(float(x), 3)), indent=1))
