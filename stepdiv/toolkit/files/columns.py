"""Which column of a file has which role."""

import re
import string
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import takewhile
from typing import Any

from stepdiv.toolkit.files.fields import as_messages, has_decimal_commas, is_blank, structured
from stepdiv.toolkit.files.table_rows import AmbiguousCell, Row, column_key

SAMPLES = ("responses", "completions", "generations", "resps", "outputs")
"""Columns whose list is one of whole responses, and not of one response's steps."""
ROLES = {
    "question": (
        *("question", "problem", "prompt", "messages", "query", "conversations", "conversation"),
        *("question_stem", "question_text", "stem", "input", "instruction"),
    ),
    "answer": (
        *("answer_idx", "answer", "ground_truth", "final_answer", "reference", "target"),
        *("answerkey", "answer_key", "answer_index", "correct_answer", "expected_answer"),
        *("gold", "gold_answer", "answers", "targets"),
    ),
    "response": ("response", "steps", "completion", *SAMPLES, "output", "solution"),
    "correct": ("correct", "is_correct", "final_answer_correct", "label"),
    "id": ("id", "unique_id", "problem_id", "realidx", "doc_id"),
    "options": ("options", "choices"),
}
"""For each role, the columns that take it unless one is named, best first."""

# The start of the question, as in SVAMP and Alpaca.
_BODIES = {"question": "body", "input": "instruction"}
# lm-evaluation-harness keeps the problem in the first, and verl the reference in the second.
_CONTAINERS = ("doc", "reward_model")
_USUAL = {name for role in ("question", "answer", "options") for name in ROLES[role]} | {"text"}


def _unnested(values: Mapping[str, Any], named: list[str], above: str = "") -> dict[str, Any]:
    """An object that holds a problem's parts becomes columns such as "question.stem"."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        key, inner = column_key(above + name), value
        wanted = any(each.startswith(f"{key}_") for each in named)
        if wanted or column_key(name) in (*ROLES["question"], *_CONTAINERS):
            inner = structured(value)
            if inner is not value and isinstance(inner, dict):  # which may be a question as typed
                wanted = wanted or any(column_key(str(x)) in _USUAL for x in inner)
            else:
                wanted = isinstance(inner, dict)
        if wanted and isinstance(inner, dict) and not as_messages(inner):
            flat |= _unnested({str(k): x for k, x in inner.items()}, named, f"{above}{name}.")
        else:
            flat[above + name] = value
    return flat


class Columns:
    """
    Attributes:
        rows: Those given, with objects taken apart.
        keys: The key of each role's column.
        rivals: The keys of other columns that could be the reference.
        option_keys: Those of the columns A, B, C and so on, if they hold the options.
        first_error: Whether `label` is the first wrong step, as beside ProcessBench's `steps`.
        body: The key of the column that holds the start of the question.
        decimal_commas: Whether the answers in a spreadsheet are written like 1,5.
    """

    def __init__(
        self,
        rows: list[Row],
        named: Mapping[str, str | None] | None,
        needs: str | None = "question",
    ) -> None:
        """`named` are the columns that the user chose; None if the command has no such options."""
        self._can_name, named, self._key = named is not None, named or {}, cache(column_key)
        dotted = [column_key(name) for name in named.values() if name and "." in name]
        self.rows = [_taken_apart(row, dotted) for row in rows]
        self._names = list(dict.fromkeys(name for row in self.rows for name in row.values))
        keys = set(map(self._key, self._names))
        unclaimed = keys - {column_key(name) for name in named.values() if name}
        self.keys: dict[str, str] = {}
        self.rivals: list[str] = []
        for role in ROLES:
            if (name := named.get(role)) and column_key(name) not in keys:
                raise ValueError(f"there is no column {name!r}; the columns are {self._names}")
            if found := [column_key(name)] if name else self._usual(role, unclaimed):
                self.keys[role] = found[0]
                self.rivals += found[1:] * (role == "answer")
        if needs and needs not in self.keys:
            raise self.missing(needs)
        labels = [x for x in self.values("label") if not is_blank(x)]
        are_numbers = "label" in unclaimed and all(map(is_whole, labels))
        self.first_error = self.keys.get("response") == "steps" and are_numbers
        # Beside a reference, a 0 or a 1 may as well be a class as a verdict.
        may_be_class = bool(labels) and are_numbers and "answer" in self.keys
        if (self.first_error or may_be_class) and self.keys.get("correct") == "label":
            del self.keys["correct"]
        self.body = next(
            (x for x in [_BODIES.get(self.keys.get("question", ""))] if x in unclaimed), None
        )
        self.option_keys = [] if "options" in self.keys else self._lettered_keys(unclaimed)
        self.decimal_commas = has_decimal_commas(self.values(self.keys.get("answer")))

    def _usual(self, role: str, keys: set[str]) -> list[str]:
        """Best first. What was inside an object counts only if no column of the file's own does."""
        own = [key for key in ROLES[role] if key in keys]
        if own or role not in ("question", "answer", "options"):
            return own
        inner = [(self._key(x.rpartition(".")[2]), self._key(x)) for x in self._names if "." in x]
        return [key for usual in ROLES[role] for end, key in inner if end == usual and key in keys]

    def _lettered_keys(self, keys: set[str]) -> list[str]:
        """Columns a, b and c may be a sum's terms, unless they are capitals or answers."""
        for prefix in ("option_", "choice_", "option", "choice", ""):
            found = list(takewhile(keys.__contains__, (prefix + x for x in string.ascii_lowercase)))
            answers = {str(x).strip().lower() for x in self.values(self.keys.get("answer"))}
            if found[1:] and (
                prefix or answers & {*found} or (found[2:] and self.name("a") == "A")
            ):
                return found
        return []

    def values(self, key: str | None) -> Iterator[Any]:
        return (x for row in self.rows for name, x in row.values.items() if self._key(name) == key)

    def name(self, key: str) -> str:
        return next(name.strip() for name in self._names if self._key(name) == key)

    def described(self, scoring: bool) -> str:
        roles = [role for role in self.keys if scoring or role not in ("response", "correct")]
        listed = [f"{role} is {self.name(self.keys[role])!r}" for role in roles]
        listed += [f"it follows {self.name(self.body)!r}"] if self.body else []
        listed += [f"options are {[*map(self.name, self.option_keys)]}"] if self.option_keys else []
        graded = {"answer", "correct"} & set(roles)
        return f"columns: {', '.join(listed)}" + "; none is the answer (--answer-column)" * (
            not graded
        )

    def missing(self, role: str) -> ValueError:
        return ValueError(
            f"there is no {role} column among {self._names}; call it one of {list(ROLES[role][:5])}"
            + f", or name it with --{role}-column" * self._can_name
        )

    def ambiguous(self, rival: str, place: str) -> ValueError:
        choose = "choose one with --answer-column" if self._can_name else "remove or rename one"
        return ValueError(
            f"both {self.name(self.keys['answer'])!r} and {self.name(rival)!r} could be the "
            f"reference, and they differ in {place}; {choose}"
        )

    def take(self, values: dict[str, Any], key: str | None) -> Any:
        """Removes the column's value from `values`. None if there is none."""
        if key is None:
            return None
        names = [name for name in values if self._key(name) == key]
        if len(names) > 1:
            raise ValueError(f"its columns {names} differ only in letter case or spacing")
        value = values.pop(names[0]) if names else None
        if isinstance(value, AmbiguousCell) and key != self.keys.get("id"):
            raise ValueError(f"its {names[0]} {value!r} {value.why}")
        return value


def _taken_apart(row: Row, named: list[str]) -> Row:
    try:
        return row._replace(values=_unnested(row.values, named))
    except ValueError as error:
        return row._replace(fault=str(error))


def is_whole(value: Any) -> bool:
    """pandas writes whole numbers as 2.0 once their column has a gap."""
    return re.fullmatch(r"-?\d+(\.0)?", str(value).strip()) is not None
