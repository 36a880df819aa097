"""Responses with labels: from a run, from a file of solutions, or from CoQA's conversations."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.estimators.case import Case
from stepdiv.estimators.language_model import LanguageModel
from stepdiv.learn.labels import known_steps
from stepdiv.runs.cells import as_label, is_blank
from stepdiv.runs.problems import Problem, read_problems
from stepdiv.runs.rows import column_key
from stepdiv.studies.cells import images_in
from stepdiv.studies.coqa import conversations, coqa_rows
from stepdiv.studies.example import Example
from stepdiv.trace.storage import load


def lines_of(text: str) -> list[str]:
    """A line is a step, and one with no letter or digit joins its neighbour."""
    steps = re.findall(r"(?s)[\W_]*+[^\n]+(?:\n\s*|\Z)", text)
    return [*steps[:-1], text[len("".join(steps[:-1])) :]]


def _step_labels(meta: Mapping[str, Any], size: int) -> NDArray[np.bool_] | None:
    if not is_blank(given := meta.get("step_labels")):
        words = given if isinstance(given, list) else re.findall(r"[\w.-]+", str(given))
        labels = [as_label(word) for word in words]
        if len(labels) != size or None in labels:
            raise ValueError(f"it has {size} steps, and step_labels must have a label for each")
        return np.array(labels, bool)
    if is_blank(meta.get("first_error")):
        return None
    first = str(meta["first_error"]).strip().removesuffix(".0")
    if not re.fullmatch(r"-1|\d+", first) or int(first) >= size:
        raise ValueError(f"its first_error {first!r} is not one of its {size} steps, or -1")
    return known_steps(int(first), size, 0)


def _example(problem: Problem, source: str) -> Example:
    meta = {column_key(name): value for name, value in problem.meta.items()}
    response = problem.response
    if isinstance(response, list) and isinstance(response[-1], dict) and len(response) == 1:
        response = response[0].get("content")
    steps = lines_of(response) if isinstance(response, str) else response
    images = images_in(meta.get("image") or meta.get("images"), source)
    case = Case(problem.question, steps, images=images)
    labels, correct = _step_labels(meta, len(steps)), problem.correct
    if correct is None:
        correct = problem.grader.is_right(problem.grader.extract("\n".join(steps)))
    if correct is None and labels is None:
        raise ValueError("it has no answer, label or step labels, so nothing says if it is right")
    return Example(case, bool(np.all(labels)) if correct is None else correct, labels, meta)


def _of_run(path: Path, limit: int | None, faults: list[str]) -> list[Example]:
    examples = []
    for i, trace in enumerate(load(path)[:limit]):
        if trace.label is None or not trace.text.strip():
            faults.append(f"trace {i}: it is empty or has no label")
        else:
            labels = _step_labels(trace.meta, trace.n_steps)
            examples.append(Example(Case.from_trace(trace), trace.label, labels, trace.meta))
    return examples


def read_examples(
    source: str, limit: int | None, answerer: Callable[[], LanguageModel]
) -> tuple[list[Example], list[str]]:
    """The examples, and what is wrong with each row that was left out."""
    faults: list[str] = []
    if Path(source).is_dir() or source.endswith(".safetensors"):
        examples = _of_run(Path(source), limit, faults)
    elif rows := coqa_rows(source, limit):
        examples = conversations(rows, answerer(), faults)
    else:
        read = read_problems(source, {}, scoring=True, limit=limit)
        examples, faults = [], read.faults
        for problem in read.problems:
            try:
                examples.append(_example(problem, source))
            except (TypeError, ValueError) as error:
                faults.append(f"{problem.place}: {error}")
    if not examples:
        raise ValueError(f"nothing in {source} can be used" + "".join(f"; {x}" for x in faults[:1]))
    return examples, faults
