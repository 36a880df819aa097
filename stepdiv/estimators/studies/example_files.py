"""Responses with labels: from a run, from a file of solutions, or from CoQA's conversations."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepdiv.core.scoring import split_steps
from stepdiv.core.trace import load
from stepdiv.estimators.models.case import Case
from stepdiv.estimators.models.language_model import LanguageModel
from stepdiv.estimators.studies.coqa import conversations, coqa_rows
from stepdiv.estimators.studies.example import Example
from stepdiv.estimators.studies.row_values import converted, images_in, listed, require_some
from stepdiv.toolkit.files.fields import as_label, is_blank
from stepdiv.toolkit.files.problems import Problem, read_problems
from stepdiv.toolkit.files.table_rows import column_key
from stepdiv.toolkit.predict.labels import known_steps


def _step_labels(meta: Mapping[str, Any], size: int) -> NDArray[np.bool_] | None:
    if not is_blank(given := meta.get("step_labels")):
        words = given if isinstance(given, list) else re.findall(r"[\w.+-]+", str(given))
        try:
            labels = [as_label(word) for word in words]
        except ValueError as error:
            raise ValueError(f"in step_labels, {error}") from None
        if len(labels) != size or None in labels:
            raise ValueError(f"it has {size} steps, and step_labels must have a label for each")
        return np.array(labels, bool)
    if is_blank(meta.get("first_error")):
        return None
    first = str(meta["first_error"]).strip().removesuffix(".0")
    if not re.fullmatch(r"-1|\d+", first) or int(first) >= size:
        raise ValueError(f"its first_error {first!r} is not one of its {size} steps, or -1")
    return known_steps(int(first), size, 0)


def steps_in(response: Any) -> list[str]:
    """A list, as JSON or between "|||"; the assistant's one message; or text with a step a line."""
    if isinstance(response, list) and isinstance(response[0], dict):
        if len(response) > 1:
            raise ValueError("its response has several messages; score it, and give the run")
        response = response[0].get("content")
    plain = isinstance(response, str) and not re.match(r"""\s*\[\s*["']|.*\|\|\|""", response, re.S)
    steps = split_steps(response) if plain else listed(response)
    if not steps or not all(isinstance(step, str) and step.strip() for step in steps):
        raise ValueError("each of its steps must be text, and not empty")
    return steps


def _perturbed(case: Case, meta: Mapping[str, Any], source: str) -> Case | None:
    given = meta.get("perturbed_steps") or meta.get("perturbed_response")
    images = images_in(meta.get("perturbed_image") or meta.get("perturbed_images"), source)
    steps = case.steps if is_blank(given) else steps_in(given)
    if len(steps) != len(case.steps):
        raise ValueError(f"it has {len(case.steps)} steps, and its perturbed form {len(steps)}")
    other = replace(case, steps=steps, images=images or case.images)
    return None if other == case else other


def _error_types(meta: Mapping[str, Any], size: int) -> list[str]:
    """From a list with an entry for each step, or one name for them all."""
    given = listed(meta.get("error_types") or meta.get("error_type")) or [""]
    if len(given) not in (1, size):
        raise ValueError(f"it has {size} steps and {len(given)} error types")
    return [column_key(str(name or "")) or "unnamed" for name in given * (size // len(given))]


def _labelled(case: Case, correct: bool | None, meta: Mapping[str, Any], source: str) -> Example:
    size = len(case.steps)
    labels = _step_labels(meta, size)
    if correct is None and labels is None:
        raise ValueError("it has no answer, label or step labels, so nothing says if it is right")
    right = bool(np.all(labels)) if correct is None else correct
    return Example(case, right, labels, _error_types(meta, size), _perturbed(case, meta, source))


def _example(problem: Problem, source: str) -> Example:
    meta = {column_key(name): value for name, value in problem.meta.items()}
    steps, correct = steps_in(problem.response), problem.correct
    if correct is None:
        correct = problem.grader("\n".join(steps)).correct
    images = images_in(meta.get("image") or meta.get("images"), source)
    return _labelled(Case(problem.question, steps, images=images), correct, meta, source)


def _of_run(path: Path, limit: int | None, faults: list[str]) -> list[Example]:
    examples = []
    for i, trace in enumerate(load(path)[:limit]):
        try:
            if not trace.text.strip():
                raise ValueError("it is empty")
            meta = {column_key(name): value for name, value in trace.meta.items()}
            examples.append(_labelled(Case.from_trace(trace), trace.label, meta, str(path)))
        except (TypeError, ValueError) as error:
            faults.append(f"trace {i}: {error}")
    return examples


def read_examples(
    source: str, limit: int | None, answerer: Callable[[], LanguageModel], **reading: Any
) -> tuple[list[Example], list[str]]:
    """The examples, and what is wrong with each row that was left out."""
    faults: list[str] = []
    if Path(source).is_dir() or source.endswith(".safetensors"):
        examples = _of_run(Path(source), limit, faults)
    elif rows := coqa_rows(source, limit, reading.get("split")):
        examples = conversations(rows, answerer(), faults)
    else:
        named = reading.pop("named", None)
        read = read_problems(source, named, scoring=True, limit=limit, **reading)
        faults = read.faults
        examples = converted(read.problems, lambda problem: _example(problem, source), faults)
    require_some(examples, source, faults)
    return examples, faults
