"""Conversational questions in CoQA's layout. A model answers them, and each turn is a step."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from stepdiv.core.answers.words import overlaps
from stepdiv.estimators.models.case import Case, chat
from stepdiv.estimators.models.language_model import LanguageModel, Prompt
from stepdiv.estimators.studies.example import Example
from stepdiv.estimators.studies.row_values import cells_of, converted, listed
from stepdiv.hosts.client import Missing
from stepdiv.toolkit.files.columns import ROLES
from stepdiv.toolkit.files.fields import is_blank, structured
from stepdiv.toolkit.files.readers import read_rows
from stepdiv.toolkit.files.table_rows import Row, column_key

_BRIEFLY = "Read the story, then answer each question about it in a few words."


def coqa_rows(source: str, limit: int | None, split: str | None) -> list[Row]:
    rows = list(islice(read_rows(source, ("story", *ROLES["question"]), split), limit))
    keys = {column_key(name) for row in rows for name in row.values}
    return rows if {"story", "questions"} <= keys else []


def _texts(turns: Any) -> list[str]:
    """CoQA has a list of objects, and its copy on the hub an object of lists."""
    turns = structured(turns)
    turns = turns.get("input_text") if isinstance(turns, dict) else turns
    texts = [each.get("input_text") if isinstance(each, dict) else each for each in listed(turns)]
    if not texts or any(map(is_blank, texts)):
        raise ValueError("each of its questions and answers must have an input_text")
    return [str(text) for text in texts]


def _conversation(row: Row) -> tuple[str, Case, list[Sequence[str]]]:
    """The row's place, the case with its answers left blank, and each turn's references."""
    cells = cells_of(row, "story|questions|answers|additional_answers")
    if "story" not in cells:
        raise ValueError("its story is empty")
    questions, others = _texts(cells.get("questions")), structured(cells.get("additional_answers"))
    sets = [cells.get("answers"), *(others.values() if isinstance(others, dict) else ())]
    answers = [_texts(each) for each in sets]
    if wrong := [len(each) for each in answers if len(each) != len(questions)]:
        raise ValueError(f"it has {len(questions)} questions and {wrong[0]} answers")
    case = Case(f"{_BRIEFLY}\n\n{cells['story']}", [""] * len(questions), questions)
    return row.place, case, list(zip(*answers, strict=True))


def _answered(model: LanguageModel, cases: list[Case]) -> list[Case | Missing]:
    """The model answers turn by turn, and sees its own earlier answers."""
    made: list[Any] = list(cases)
    for turn in range(max(len(case.steps) for case in cases)):
        going = [i for i, case in enumerate(made) if isinstance(case, Case) and case.steps[turn:]]
        replies = model.write([Prompt(chat(made[i].through(turn))[:-1]) for i in going], 24)
        for i, reply in zip(going, replies, strict=True):
            if isinstance(reply, Missing):
                made[i] = reply
            else:
                steps = list(made[i].steps)
                steps[turn] = reply.strip().partition("\n")[0] or "..."
                made[i] = replace(made[i], steps=steps)
    return made


def conversations(rows: list[Row], model: LanguageModel, faults: list[str]) -> list[Example]:
    read, examples = converted(rows, _conversation, faults), []
    answered = _answered(model, [case for _, case, _ in read]) if read else []
    for (place, _, references), case in zip(read, answered, strict=True):
        if isinstance(case, Missing):
            faults.append(f"{place}: {case.reason}")
        else:
            labels = np.array([*map(overlaps, case.steps, references)])
            examples.append(Example(case, bool(labels.all()), labels))
    return examples
