"""Reads incremental questions, and secrets for Hinter–Guesser to be played on."""

import re
from itertools import islice
from typing import Any

from stepdiv.estimators.dialogues import Dialogue
from stepdiv.estimators.studies.row_values import cells_of, converted, listed, require_some
from stepdiv.toolkit.files.fields import is_blank
from stepdiv.toolkit.files.readers import read_rows
from stepdiv.toolkit.files.table_rows import Row


def _hints(cells: dict[str, Any]) -> list[str]:
    numbered = {
        int(found[1]): value
        for key, value in cells.items()
        if (found := re.fullmatch(r"(?:clue|hint)_?(\d+)", key))
    }
    together = listed(cells.get("clues", cells.get("hints")))
    if numbered and together:
        raise ValueError("it has both a list of clues and numbered ones")
    hints = together or [numbered[number] for number in sorted(numbered)]
    if any(is_blank(hint) or isinstance(hint, list | dict) for hint in hints):
        raise ValueError("each of its clues must be text")
    if len(hints) == 1 and ";" in str(hints[0]):
        raise ValueError('its clues may be one or several; part them with "|||" or line breaks')
    return [str(hint).strip() for hint in hints]


def _dialogue(row: Row) -> Dialogue:
    cells = cells_of(row, r"answer|secret|task|question|aliases|(clue|hint)(s|_?\d+)")
    hints = _hints(cells)
    if not hints and "secret" not in cells:
        raise ValueError("it needs an answer and clues (or clue 1, clue 2, …), or else a secret")
    if (answer := cells.get("answer", cells.get("secret"))) is None:
        raise ValueError("its answer is empty")
    task = cells.get("task", cells.get("question"))
    given = [*listed(answer), *listed(cells.get("aliases"))]
    first, *aliases = (str(name).strip().removesuffix(".0") for name in given)
    return Dialogue(hints, first, str(task or Dialogue.task).strip(), aliases)


def read_dialogues(
    source: str, limit: int | None, split: str | None = None
) -> tuple[list[Dialogue], list[str]]:
    """A row with a secret alone gives a dialogue with no hints yet."""
    faults: list[str] = []
    dialogues = converted(
        islice(read_rows(source, ("answer", "secret"), split), limit), _dialogue, faults
    )
    require_some(dialogues, source, faults)
    return dialogues, faults
