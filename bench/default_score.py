"""
The score that needs no fitting, beside the baselines, on traces that can be judged.

    python bench/default_score.py NAME=RUN ... > results/default-score.json

A folder from `trivia_run.py` is labelled here: an answer is right if it holds an accepted name.
"""

import json
import re
import sys
import unicodedata
from pathlib import Path

import numpy as np

import stepdiv
from stepdiv.metrics.answer_metrics import auroc_with_interval
from stepdiv.toolkit.predict.grouping import problem_numbers
from stepdiv.toolkit.predict.rankings import DEFAULT


def words(text):
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().casefold()
    return " ".join(re.findall(r"\w+", plain))


def is_right(trace):
    if "names" not in trace.meta:
        return trace.label
    return any(f" {x} " in f" {words(trace.text)} " for x in map(words, trace.meta["names"]) if x)


def measured(folder):
    made = [t for file in sorted(Path(folder).glob("*.safetensors")) for t in stepdiv.load(file)]
    traces = [t for t, x in zip(made, stepdiv.confidence(made), strict=True) if not np.isnan(x)]
    right, problems = [*map(is_right, traces)], problem_numbers(traces)
    names = ("length", "mean log-probability", "numbers and answer", DEFAULT)
    scores = {name: stepdiv.confidence(traces, name) for name in names}
    digits = stepdiv.confidence(traces, "log-probability summed over digits")
    scores["digits plus the mean"] = digits + scores["mean log-probability"]
    auroc = {name: auroc_with_interval(right, x, problems) for name, x in scores.items()}
    counts = {"traces": len(made), "judged": len(traces), "right": sum(right)}
    return counts | {"auroc": {name: np.round(x, 3).tolist() for name, x in auroc.items()}}


runs = dict(argument.split("=", 1) for argument in sys.argv[1:])
print(json.dumps({name: measured(folder) for name, folder in runs.items()}, indent=1))
