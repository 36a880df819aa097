"""Finds the question, answer, response and label among a row's columns."""

import json
import math
import re
import string
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from stepdiv.evaluation.grading import Grader, reference_from
from stepdiv.runs.readers import Row, column_key, read_rows

ROLES = {
    "question": ("question", "problem", "prompt", "messages", "query"),
    "answer": ("answer_idx", "answer", "ground_truth", "final_answer", "reference", "target"),
    "response": ("response", "steps", "completion", "output", "solution"),
    "correct": ("correct", "is_correct", "final_answer_correct", "label"),
    "id": ("id", "unique_id", "problem_id", "realidx"),
    "options": ("options", "choices"),
}
"""For each role, the columns that take it unless one is named, best first."""

_LABELS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "correct", "right"), True)
_LABELS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "incorrect", "wrong"), False)

# How spreadsheets write numbers that would be misread as LaTeX.
_UNCLEAR = {
    r"-?\d[\d. \xa0]*,(\d\d?|\d{4,})": "may be a decimal or a list; write 1.5 or 1, 5",
    r"\([\d.]+\)|\d[\d,.]*-": "may be a negative number; write it with a leading minus",
    r"#[A-Z/0]+[!?]": "is a spreadsheet's error",
}


@dataclass
class Problem:
    """One trace to make: a sample to generate, or a response to score."""

    place: str
    question: str | list[dict[str, Any]]
    grader: Grader
    meta: dict[str, Any]
    has_options: bool = False
    group: str | int = 0
    sample: int = 0
    response: Any = None
    correct: bool | None = None


@dataclass
class Problems:
    problems: list[Problem] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def _blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _structured(value: Any) -> Any:
    """A CSV cell can hold a list or an object only as JSON."""
    if isinstance(value, str) and re.match(r'\s*(\[\s*[{"]|\{\s*")', value):
        try:
            return json.loads(value)
        except json.JSONDecodeError:
            pass
    return value


def _label(value: Any) -> bool | None:
    if _blank(value):
        return None
    if (word := str(value).strip().casefold()) not in _LABELS:
        raise ValueError(f"its label is {value!r}, and must be true or false, yes or no, 1 or 0")
    return _LABELS[word]


def _options(value: Any) -> dict[str, str]:
    options = {} if _blank(value) else _structured(value)
    if isinstance(options, list):
        options = dict(zip(string.ascii_uppercase, options, strict=False))
    if not isinstance(options, dict) or not all(re.fullmatch("[A-Z]", key) for key in options):
        raise ValueError("its options must be a list, or an object whose keys are capital letters")
    return {letter: str(text) for letter, text in options.items() if text is not None}


def _grader(answer: Any, options: dict[str, str]) -> Grader:
    reference = None if _blank(answer) else reference_from(answer)
    if reference is None or not options:
        alone = re.fullmatch(r"\(?([A-J])\)?", reference or "")
        return Grader(alone[1], tuple("ABCDEFGHIJ")) if alone else Grader(reference, tuple(options))
    if reference.isdecimal() and int(reference) <= len(options):
        raise ValueError(
            f"its answer {answer!r} may be an option's place or its text; give a letter"
        )
    letter = reference.strip("(). ").upper()
    named = [letter] if letter in options else []
    named = named or [key for key, text in options.items() if text.strip() == reference]
    if len(named) != 1:
        raise ValueError(f"its answer {answer!r} is not the letter or the text of one option")
    return Grader(named[0], tuple(options))


class _Layout:
    """Which column has which role."""

    def __init__(self, rows: list[Row], named: Mapping[str, str | None], scoring: bool) -> None:
        names = list(dict.fromkeys(name for row in rows for name in row.values))
        self.scoring, self.names = scoring, names
        keys = {column_key(name) for name in names}
        unclaimed = keys - {column_key(name) for name in named.values() if name}
        self.keys: dict[str, str] = {}
        for role, usual in ROLES.items():
            if (name := named.get(role)) and column_key(name) not in keys:
                raise ValueError(f"there is no column {name!r}; the columns are {names}")
            if found := [column_key(name)] if name else [key for key in usual if key in unclaimed]:
                self.keys[role] = found[0]
        # In ProcessBench, `label` beside `steps` is the first wrong step.
        labels = [x for row in rows for n, x in row.values.items() if column_key(n) == "label"]
        indices = all(_blank(x) or re.fullmatch(r"-?\d+", str(x).strip()) for x in labels)
        self.first_error = self.keys.get("response") == "steps" and "label" in unclaimed and indices
        if self.first_error and self.keys.get("correct") == "label":
            del self.keys["correct"]
        self.body = "body" in keys and self.keys.get("question") == "question"  # SVAMP
        if "question" not in self.keys:
            raise self.missing("question")

    def missing(self, role: str) -> ValueError:
        return ValueError(
            f"there is no {role} column among {self.names}; call it one of {list(ROLES[role])}, "
            f"or name it with --{role}-column"
        )

    def problems(self, row: Row) -> list[Problem]:
        rest = {column_key(name): (name, value) for name, value in row.values.items()}
        if len(rest) < len(row.values):
            raise ValueError("two of its columns differ only in letter case or spacing")

        def take(key: str | None) -> Any:
            return rest.pop(key or "\0", (None, None))[1]

        question, answer, response, correct, given_id, options = (
            take(self.keys.get(r)) for r in ROLES
        )
        question, options = _structured(question), _options(options)
        if _blank(question):
            raise ValueError("its question is empty")
        if not (isinstance(question, list) and all(isinstance(m, dict) for m in question)):
            parts = [take("body") if self.body else None, question]
            question = " ".join(str(part).strip() for part in parts if not _blank(part))
            question += "".join(f"\n{letter}. {text}" for letter, text in options.items())
        elif question[-1].get("role") == "assistant":  # a whole example: it must not be shown
            *question, last = question
            response = [last] if _blank(response) else response
        for pattern, why in _UNCLEAR.items() if row.from_spreadsheet else ():
            if re.fullmatch(pattern, (answer or "").strip()):
                raise ValueError(f"its answer {answer!r} {why}")
        grader = _grader(answer, options)
        meta = {"question": question, "reference": grader.reference}
        meta |= {} if _blank(given_id) else {"id": given_id}
        responses: list[tuple[Any, Any, dict[str, str]]] = [(response, correct, {})]
        if self.scoring:
            if self.first_error and not _blank(first := take("label")):
                meta["first_error"] = int(first)
            # GSM8K's example solutions keep several, each in an object of its own.
            nested = [k for k, (_, x) in rest.items() if isinstance(x, dict) and "solution" in x]
            if nested and response is None:
                taken = [(key, take(key)) for key in nested]
                responses = [(x["solution"], x.get("is_correct"), {"solver": k}) for k, x in taken]
            elif response is None and "response" not in self.keys:
                raise self.missing("response")
        elif not _blank(correct) and self.keys["correct"] == "label":
            meta["label"] = correct
        # Dates and decimals, which Parquet may hold, travel as text.
        meta = json.loads(json.dumps(dict(rest.values()) | meta, default=str))
        problems = []
        for text, label, more in responses:
            problems.append(
                problem := Problem(row.place, question, grader, meta | more, bool(options))
            )
            if self.scoring:
                if _blank(text):
                    raise ValueError("its response is empty")
                listed = _structured(text) if self.keys.get("response") == "steps" else text
                if isinstance(listed, dict):
                    raise ValueError("its response is an object, and must be text or a list")
                problem.response = listed if isinstance(listed, list) else str(text)
                if self.first_error and not -1 <= meta.get("first_error", -1) < len(
                    problem.response
                ):
                    raise ValueError(f"its label {meta['first_error']} is not one of its steps")
                problem.correct = _label(label)
        return problems


def read_problems(
    source: str,
    columns: Mapping[str, str | None],
    *,
    scoring: bool,
    samples: int = 1,
    limit: int | None = None,
    split: str | None = None,
) -> Problems:
    """Rows with the same question share a group, so that no fold ever separates them."""
    wanted = [column_key(name)] if (name := columns.get("question")) else ROLES["question"]
    rows = list(islice(read_rows(source, wanted, split), limit))
    if not any(row.values for row in rows):
        why = f"{rows[0].place}: {rows[0].fault}" if rows and rows[0].fault else "it is empty"
        raise ValueError(f"{source} has no rows of problems: {why}")
    try:
        layout = _Layout(rows, columns, scoring)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    found = Problems()
    groups: dict[str, str | int] = {}
    counts: Counter[str | int] = Counter()
    for number, row in enumerate(rows, 1):
        try:
            if row.fault:
                raise ValueError(row.fault)
            problems = [problem for _ in range(samples) for problem in layout.problems(row)]
        except (TypeError, ValueError) as error:
            found.faults.append(f"{row.place}: {error}")
            continue
        for problem in problems:
            name = str(problem.meta.get("id", "row " * ("id" in layout.keys) + str(number))).strip()
            problem.group = groups.setdefault(json.dumps(problem.question), name)
            problem.sample = counts[problem.group]
            counts[problem.group] += 1
        found.problems += problems
    if not found.problems:
        raise ValueError(f"no row of {source} can be used; {found.faults[0]}")
    return found
