"""Makes problems, to solve or to score, from a file's rows."""

import json
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from stepdiv._extras import optional
from stepdiv.core.answers.grading import Grader, OwnGrader
from stepdiv.toolkit.files import fields
from stepdiv.toolkit.files.columns import ROLES, SAMPLES, Columns
from stepdiv.toolkit.files.fields import is_blank
from stepdiv.toolkit.files.readers import read_rows
from stepdiv.toolkit.files.references import check_references, grader_of, take_options
from stepdiv.toolkit.files.table_rows import Row, column_key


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
    columns: str = ""
    """Which column has which role, in words."""

    def check_gradable(self) -> None:
        """Raises before a model is run, if formulas would be left ungraded."""
        if any(p.grader.needs_math_verify and p.correct is None for p in self.problems):
            optional("math_verify", "math")


def _question_text(parts: list[Any], options: dict[str, str], joint: str) -> str:
    if any(isinstance(part, dict | list) and part for part in parts):
        raise ValueError("its question is a list or an object, and must be text or chat messages")
    text = joint.join(str(part).strip() for part in parts if not is_blank(part))
    return text + "".join(f"\n{letter}. {option}" for letter, option in options.items())


def _response(value: Any, are_steps: bool) -> Any:
    if is_blank(value):
        raise ValueError("its response is empty")
    listed = fields.as_messages(value) or (fields.structured(value) if are_steps else value)
    if isinstance(listed, dict):
        raise ValueError("its response is an object, and must be text or a list")
    return listed if isinstance(listed, list) else str(value)


def _responses(
    rest: dict[str, Any], response: Any, correct: Any, columns: Columns
) -> list[tuple[Any, Any, dict[str, str]]]:
    """Each response of a row, with its label and what it adds to the meta."""
    # GSM8K's example solutions keep several, each in an object of its own.
    nested = [name for name, x in rest.items() if isinstance(x, dict) and "solution" in x]
    if nested and response is None:
        taken = {column_key(name): rest.pop(name) for name in nested}
        return [(x["solution"], x.get("is_correct"), {"solver": k}) for k, x in taken.items()]
    if response is None and "response" not in columns.keys:
        raise columns.missing("response")
    samples = (
        fields.structured(response) if columns.keys.get("response", "").endswith(SAMPLES) else None
    )
    if not (samples and isinstance(samples, list)) or fields.as_messages(samples):
        return [(response, correct, {})]
    if columns.keys["response"] == "resps":  # which has a list for each request
        samples = [x for each in samples for x in (each if isinstance(each, list) else [each])]
        if not all(isinstance(each, str) for each in samples):
            raise ValueError(
                "its resps are the likelihoods of choices, and hold no written response"
            )
    labels = [None] * len(samples) if is_blank(correct) else fields.as_labels(correct)
    if len(labels) != len(samples):
        raise ValueError(f"it has {len(samples)} responses and {len(labels)} labels")
    return [(*pair, {}) for pair in zip(samples, labels, strict=True)]


def _problems(row: Row, columns: Columns, scoring: bool, own: OwnGrader | None) -> list[Problem]:
    rest, grader = dict(row.values), grader_of(row, columns, columns.keys.get("answer"), own)
    question, _, response, correct, given_id = (
        columns.take(rest, columns.keys.get(role)) for role in ROLES if role != "options"
    )
    options, _ = take_options(rest, columns)
    if (messages := fields.as_messages(question)) is None:
        body = columns.take(rest, columns.body)
        if is_blank(question) and (is_blank(body) or columns.body == "body"):
            raise ValueError("its question is empty")
        question = _question_text(
            [body, question], options, " " if columns.body == "body" else "\n\n"
        )
    elif messages[-1].get("role") == "assistant":  # a whole example: it must not be shown
        question, response = messages[:-1], messages[-1:] if is_blank(response) else response
    else:
        question = messages
    meta = {"question": question, "reference": grader.reference}
    meta |= {} if is_blank(given_id) else {"id": given_id}

    def problem(more: dict[str, Any], **scored: Any) -> Problem:
        # Dates and decimals, which Parquet may hold, travel as text.
        plain = json.loads(json.dumps(rest | meta | more, default=str))
        return Problem(row.place, question, grader, plain, bool(options), **scored)

    if not scoring:
        is_label = not is_blank(correct) and columns.keys["correct"] == "label"
        return [problem({"label": correct} if is_label else {})]
    if columns.first_error and not is_blank(first := columns.take(rest, "label")):
        meta["first_error"] = int(float(first))
    problems = []
    for value, label, more in _responses(rest, response, correct, columns):
        text = _response(value, columns.keys.get("response") == "steps")
        if not -1 <= meta.get("first_error", -1) < len(text):
            raise ValueError(f"its label {meta['first_error']} is not one of its steps")
        problems.append(problem(more, response=text, correct=fields.as_label(label)))
    return problems


def spelling(question: Any) -> str:
    """The same however the accents are encoded."""
    return unicodedata.normalize("NFC", json.dumps(question, ensure_ascii=False, default=str))


def read_problems(
    source: str,
    named: Mapping[str, str | None] | None,
    *,
    scoring: bool,
    samples: int = 1,
    limit: int | None = None,
    split: str | None = None,
    grader: OwnGrader | None = None,
) -> Problems:
    """
    `named` is as in `Columns`. Rows with the same question share a group, so that no fold ever
    separates them.
    """
    name = named.get("question") if named else None
    wanted = (
        [*map(column_key, (name, name.partition(".")[0]))] if name else [*ROLES["question"], "doc"]
    )
    rows = list(islice(read_rows(source, wanted, split), limit))
    if not any(row.values for row in rows):
        why = f"{rows[0].place}: {rows[0].fault}" if rows and rows[0].fault else "it is empty"
        raise ValueError(f"{source} has no rows of problems: {why}")
    try:
        columns = Columns(rows, named)
        check_references(columns)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    found = Problems(columns=columns.described(scoring))
    groups: dict[str, str | int] = {}
    counts: Counter[str | int] = Counter()
    first_rows: dict[str, tuple[str, str]] = {}
    for number, row in enumerate(columns.rows, 1):
        try:
            if row.fault:
                raise ValueError(row.fault)
            problems = [
                problem
                for _ in range(samples)
                for problem in _problems(row, columns, scoring, grader)
            ]
        except (TypeError, ValueError) as error:
            found.faults.append(f"{row.place}: {error}")
            continue
        for problem in problems:
            name = str(
                problem.meta.get("id", "row " * ("id" in columns.keys) + str(number))
            ).strip()
            question = spelling(problem.question)
            place, first = first_rows.setdefault(name, (row.place, question))
            if first != question:
                raise ValueError(
                    f"{source}: {place} and {row.place} have the id {name!r} and different "
                    "questions; give each an id of its own, or name another column with --id-column"
                )
            problem.group = groups.setdefault(question, name)
            problem.sample = counts[problem.group]
            counts[problem.group] += 1
        found.problems += problems
    if not found.problems:
        raise ValueError(f"no row of {source} can be used; {found.faults[0]}")
    return found
