"""A row's options and reference, and the checks that a file leaves no doubt about them."""

import re
from contextlib import suppress
from typing import Any

from stepdiv.core.answers.equivalence import kind_of, matches
from stepdiv.core.answers.grading import Grader, OwnGrader, grader_for
from stepdiv.toolkit.files import fields
from stepdiv.toolkit.files.columns import Columns
from stepdiv.toolkit.files.fields import is_blank
from stepdiv.toolkit.files.table_rows import Row


def take_options(rest: dict[str, Any], columns: Columns) -> tuple[dict[str, str], dict[str, str]]:
    if not (columns.option_keys or "options" in columns.keys):
        return {}, {}
    if not columns.option_keys:
        return fields.as_options(columns.take(rest, columns.keys.get("options")))
    cells = {key[-1]: columns.take(rest, key) for key in columns.option_keys}
    return fields.as_options({letter: x for letter, x in cells.items() if not is_blank(x)})


def grader_of(row: Row, columns: Columns, key: str | None, own: OwnGrader | None = None) -> Grader:
    rest = dict(row.values)
    answer, (options, letters) = columns.take(rest, key), take_options(rest, columns)
    if own:
        return Grader(None if is_blank(answer) else answer, options, own)
    if row.from_spreadsheet:
        fields.check_typed_answer(answer, columns.decimal_commas)
    # lm-evaluation-harness's target is a place, whatever the labels.
    is_place = key == "target" and columns.keys.get("options", "").startswith("doc_")
    letter = None if is_place else letters.get(str(answer).strip())
    reference = letter or fields.as_reference(answer)
    if reference is not None and not options and key == columns.keys.get("answer"):
        aliases = fields.as_reference(columns.take(rest, "aliases"))
        if aliases is not None:
            reference = [*_as_list(reference), *_as_list(aliases)]
    return grader_for(reference, options)


def _as_list(reference: Any) -> list[Any]:
    return reference if isinstance(reference, list) else [reference]


def check_references(columns: Columns) -> None:
    """Raises where another column, or another way to count the options, may be the one meant."""
    key = columns.keys.get("answer")
    for rival in columns.rivals:
        for row in columns.rows:
            if differ(row, columns, key, rival):
                raise columns.ambiguous(rival, row.place)
    counts_from: dict[int, str] = {}
    for row in columns.rows if columns.option_keys or "options" in columns.keys else ():
        with suppress(TypeError, ValueError):  # such a row is reported later
            rest = dict(row.values)
            answer = str(columns.take(rest, key)).strip().removesuffix(".0")
            options, letters = take_options(rest, columns)
            if options and not letters and answer not in options.values():
                counts_from.setdefault({"0": 0, str(len(options)): 1}.get(answer, -1), row.place)
    if 1 in counts_from and 0 not in counts_from:
        raise ValueError(
            f"its answers seem to count the options from 1, as in {counts_from[1]}, and stepdiv "
            "counts them from 0; give letters"
        )


def differ(row: Row, columns: Columns, key: str | None, rival: str) -> bool:
    try:
        taken, other = (grader_of(row, columns, each) for each in (key, rival))
    except (TypeError, ValueError):
        return False
    # An option's text may look like another option's letter, as where it names a part of a figure.
    text = str(columns.take(dict(row.values), rival)).strip()
    if any(taken.options.get(letter, "").strip() == text for letter in taken.accepted):
        return False
    return bool(other.accepted) and not any(
        _agree(a, b) for a in taken.accepted for b in other.accepted
    )


def _agree(a: str, b: str) -> bool:
    """Formulas must be written alike, so that reading a file never needs math-verify."""
    if "formula" in map(kind_of, (a, b)):
        return re.sub(r"[\s$]", "", a) == re.sub(r"[\s$]", "", b)
    return bool(matches(a, b))
