"""What a field of a row means: a label, a list of options, chat messages, or a reference answer."""

import ast
import json
import math
import re
import string
import unicodedata
from collections.abc import Iterable
from typing import Any

from stepdiv.core.scoring import CURRENCIES
from stepdiv.toolkit.data.grading import Grader, reference_from
from stepdiv.toolkit.data.limits import TOO_DEEP, measure

_LABELS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "correct", "right"), True)
_LABELS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "incorrect", "wrong"), False)

_DECIMAL_COMMA = r"-?(\d[\d.\s]*,(\d\d?|\d{4,})|0,\d{3})"
_MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"

# How spreadsheets write numbers that would be misread.
_UNCLEAR = {
    _DECIMAL_COMMA: "may be a decimal or a list; write 1.5 or 1, 5",
    r"-?\d{1,3}(\.\d{3})+(\.|,)\d{3}": "has points between its thousands; leave them out",
    r"\((?=\.?\d)\d*(,\d{3})*(\.\d*)?\)|\d[\d,.]*-": (
        "may be a negative number; write it with a leading minus"
    ),
    r"-?\d\.\d{5}E\+1\d": "was rounded by a spreadsheet; write all its digits",
    rf"\d\d?-{_MONTH}|{_MONTH}-\d\d": "is a date, as a spreadsheet makes of 3/4; store it as text",
    r"#[A-Z/0]+[!?]": "is a spreadsheet's error",
}
# No one ends a decimal with a 0, so 1,000 is a thousand even there.
_UNCLEAR_AMONG_COMMAS = {
    r"-?[1-9]\d{0,2}(\.\d{3}|,\d\d[1-9])": (
        "may be thousands or a decimal, as other answers look like 1,5; write 1250 or 1.2500"
    )
}


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


def _as_python_prints(text: str) -> Any:
    """pandas writes lists so. numpy leaves out the commas, which would join the strings."""
    value = ast.literal_eval(text.strip())
    if "".join(repr(value).split()) != "".join(text.split()):
        raise ValueError(text)
    return value


def structured(value: Any) -> Any:
    """The list or object that a table's cell spells out; any other value as it is."""
    if not (isinstance(value, str) and re.match(r"""\s*(\[\s*[{"']|\{\s*["'])""", value)):
        return value
    for parse in (json.loads, _as_python_prints):
        try:
            parsed = parse(value)
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
        except RecursionError:
            raise ValueError(TOO_DEEP) from None
        measure(parsed)
        return parsed
    return value


def as_messages(value: Any) -> list[dict[str, Any]] | None:
    """None if it is not a chat."""
    found = structured(value)
    if isinstance(found, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']""", found):
        raise ValueError("its chat messages are cut short, or are not written as JSON")
    if isinstance(found, dict) and {"role", "content"} <= found.keys():
        return [found]
    if not (found and isinstance(found, list) and all(isinstance(m, dict) for m in found)):
        return None
    return found if found is value or all("role" in message for message in found) else None


def as_label(value: Any) -> bool | None:
    if is_blank(value):
        return None
    word = unicodedata.normalize("NFKC", str(value)).strip().removesuffix(".").casefold()
    if word not in _LABELS:
        raise ValueError(f"its label is {value!r}, and must be true or false, yes or no, 1 or 0")
    return _LABELS[word]


def as_options(value: Any) -> dict[str, str]:
    options = {} if is_blank(value) else structured(value)
    if isinstance(options, str) and re.fullmatch(r"\s*\[-?[\d.]+(, -?[\d.]+)+\]\s*", options):
        options = options.strip(" []").split(", ")
    if isinstance(options, list):
        options = dict(zip(string.ascii_uppercase, options, strict=False))
    if not isinstance(options, dict) or not all(re.fullmatch("[A-Z]", key) for key in options):
        raise ValueError("its options must be a list, or an object whose keys are capital letters")
    return {letter: str(text) for letter, text in options.items() if text is not None}


def _amount(cell: Any) -> str:
    """Without its currency or per cent sign. Two dollar signs are LaTeX's."""
    return re.sub(f"[{CURRENCIES}%]", "", str(cell), count=1).strip()


def has_decimal_commas(answers: Iterable[Any]) -> bool:
    """One such answer may be a list, so they must outnumber those with a decimal point."""
    amounts = [*map(_amount, answers)]
    commas = sum(bool(re.fullmatch(_DECIMAL_COMMA, amount)) for amount in amounts)
    return commas > sum(bool(re.fullmatch(r"-?\d*\.(\d\d?|\d{4,})", x)) for x in amounts)


def check_typed_answer(answer: Any, among_decimal_commas: bool) -> None:
    """Refuses what a spreadsheet's user may have meant in two ways."""
    for pattern, why in (
        _UNCLEAR | (_UNCLEAR_AMONG_COMMAS if among_decimal_commas else {})
    ).items():
        if re.fullmatch(pattern, _amount(answer)):
            raise ValueError(f"its answer {answer!r} {why}")


def as_grader(answer: Any, options: dict[str, str]) -> Grader:
    if isinstance(listed := structured(answer), list) and len(listed) == 1:
        answer = listed[0]
    reference = None if is_blank(answer) else reference_from(answer)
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
