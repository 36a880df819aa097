"""Which column of a file has which role."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from stepdiv.toolkit.data.fields import has_decimal_commas, is_blank
from stepdiv.toolkit.data.table_rows import AmbiguousCell, Row, column_key

ROLES = {
    "question": ("question", "problem", "prompt", "messages", "query"),
    "answer": ("answer_idx", "answer", "ground_truth", "final_answer", "reference", "target"),
    "response": ("response", "steps", "completion", "output", "solution"),
    "correct": ("correct", "is_correct", "final_answer_correct", "label"),
    "id": ("id", "unique_id", "problem_id", "realidx"),
    "options": ("options", "choices"),
}
"""For each role, the columns that take it unless one is named, best first."""


class Columns:
    """
    Attributes:
        keys: The key of each role's column.
        first_error: Whether `label` is the first wrong step, as beside ProcessBench's `steps`.
        body: Whether `body` holds the start of the question, as in SVAMP.
        decimal_commas: Whether the answers in a spreadsheet are written like 1,5.
    """

    def __init__(self, rows: list[Row], named: Mapping[str, str | None] | None) -> None:
        """`named` are the columns that the user chose; None if the command has no such options."""
        self._can_name, named = named is not None, named or {}
        self._rows, self._key = rows, cache(column_key)
        self._names = list(dict.fromkeys(name for row in rows for name in row.values))
        keys = set(map(self._key, self._names))
        unclaimed = keys - {column_key(name) for name in named.values() if name}
        self.keys: dict[str, str] = {}
        for role, usual in ROLES.items():
            if (name := named.get(role)) and column_key(name) not in keys:
                raise ValueError(f"there is no column {name!r}; the columns are {self._names}")
            if found := [column_key(name)] if name else [key for key in usual if key in unclaimed]:
                self.keys[role] = found[0]
        if "question" not in self.keys:
            raise self.missing("question")
        self.first_error = (
            self.keys.get("response") == "steps"
            and "label" in unclaimed
            and all(is_blank(x) or _is_whole(x) for x in self._values("label"))
        )
        if self.first_error and self.keys.get("correct") == "label":
            del self.keys["correct"]
        self.body = "body" in keys and self.keys["question"] == "question"
        self.decimal_commas = has_decimal_commas(self._values(self.keys.get("answer")))

    def _values(self, key: str | None) -> Iterator[Any]:
        return (x for row in self._rows for name, x in row.values.items() if self._key(name) == key)

    def described(self, scoring: bool) -> str:
        names = {self._key(name): name.strip() for name in self._names}
        roles = [role for role in self.keys if scoring or role not in ("response", "correct")]
        listed = ", ".join(f"{role} is {names[self.keys[role]]!r}" for role in roles)
        graded = {"answer", "correct"} & set(roles)
        return f"columns: {listed}" + ("" if graded else "; none is the answer (--answer-column)")

    def missing(self, role: str) -> ValueError:
        return ValueError(
            f"there is no {role} column among {self._names}; call it one of {list(ROLES[role])}"
            + f", or name it with --{role}-column" * self._can_name
        )

    def take(self, values: dict[str, Any], key: str | None) -> Any:
        """Removes the column's value from `values`. None if there is none."""
        names = [name for name in values if self._key(name) == key]
        if len(names) > 1:
            raise ValueError(f"its columns {names} differ only in letter case or spacing")
        value = values.pop(names[0]) if names else None
        if isinstance(value, AmbiguousCell) and key != self.keys.get("id"):
            raise ValueError(f"its {names[0]} {value!r} {value.why}")
        return value


def _is_whole(value: Any) -> bool:
    """pandas writes whole numbers as 2.0 once their column has a gap."""
    return re.fullmatch(r"-?\d+(\.0)?", str(value).strip()) is not None
