"""What a field of a row means: a label, a list of options, chat messages, or a reference answer."""

import ast
import json
import math
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from stepdiv.core.answers import CURRENCIES
from stepdiv.core.answers.grading import lettered
from stepdiv.core.scoring import content_of
from stepdiv.toolkit.files.limits import TOO_DEEP, measure

_LABELS = dict.fromkeys(("true", "t", "yes", "y", "1", "1.0", "correct", "right"), True)
_LABELS |= dict.fromkeys(("false", "f", "no", "n", "0", "0.0", "incorrect", "wrong"), False)

_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}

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
    if not (isinstance(value, str) and re.match(r"""\s*(\[\s*\[?\s*[{"']|\{\s*["'])""", value)):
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


def _message(given: dict[str, Any]) -> dict[str, Any]:
    """ShareGPT says "from" and "value"."""
    if "role" not in given and {"from", "value"} <= given.keys():
        speaker = str(given["from"]).lower()
        given = {"role": _SPEAKERS.get(speaker, speaker), "content": given["value"]}
    if not isinstance(given.get("content"), list | dict):
        return given
    if not isinstance(text := content_of(given), str):
        raise ValueError("one of its messages holds something other than text, such as an image")
    return given | {"content": text}


def as_messages(value: Any) -> list[dict[str, Any]] | None:
    """None if it is not a chat."""
    found = structured(value)
    if isinstance(found, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content|from)["']""", found):
        raise ValueError("its chat messages are cut short, or are not written as JSON")
    if isinstance(found, dict) and {"role", "content"} <= found.keys():
        return [_message(found)]
    if not (found and isinstance(found, list) and all(isinstance(m, dict) for m in found)):
        return None
    messages = list(map(_message, found))
    return messages if found is value or all("role" in message for message in messages) else None


def as_label(value: Any) -> bool | None:
    if is_blank(value):
        return None
    word = unicodedata.normalize("NFKC", str(value)).strip().removesuffix(".").casefold()
    if word not in _LABELS:
        raise ValueError(f"its label is {value!r}, and must be true or false, yes or no, 1 or 0")
    return _LABELS[word]


def listed(value: Any) -> Any:
    """The list that a table's cell spells out in JSON; any other value as it is."""
    return json.loads(value) if isinstance(value, str) and value.startswith("[") else value


def as_labels(value: Any) -> list[Any]:
    """One for each response. A table's cell may spell the list out."""
    if isinstance(value, str) and (inner := re.fullmatch(r"\s*\[(.*)\]\s*", value)):
        return re.findall(r"[\w.]+", inner[1])
    return value if isinstance(value, list) else [value]


def as_options(value: Any) -> tuple[dict[str, str], dict[str, str]]:
    """The options by letter, and the letters of those that the file labels otherwise, as with 1."""
    options, labels = {} if is_blank(value) else structured(value), []
    if isinstance(options, str) and re.fullmatch(r"\s*\[-?[\d.]+(, -?[\d.]+)+\]\s*", options):
        options = options.strip(" []").split(", ")
    if isinstance(options, list) and all(isinstance(each, dict) for each in options):
        options = {name: [each.get(name) for each in options] for name in ("text", "label")}
    if isinstance(options, dict) and isinstance(options.get("text"), list):  # ARC's
        options, labels = (
            options["text"],
            [str(x) for x in options.get("label") or () if x is not None],
        )
        if len(labels) == len(options) and all(re.fullmatch("[A-Za-z]", x) for x in labels):
            options, labels = dict(zip(labels, options, strict=True)), []
    texts = options.values() if isinstance(options, dict) else options
    if isinstance(options, dict | list) and any(isinstance(text, dict | list) for text in texts):
        raise ValueError("each of its options must be text")
    found = lettered(options)
    return found, dict(zip(labels, found, strict=False))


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


def as_reference(answer: Any) -> Any:
    """A list for several accepted answers, which SQuAD and TriviaQA keep in an object."""
    found = structured(answer)
    if isinstance(found, dict):
        parts = [found[name] for name in ("value", "text", "aliases") if name in found]
        if parts:
            return [x for part in parts for x in (part if isinstance(part, list) else [part])]
        if found is answer:
            raise ValueError(
                f"its answer is an object with the keys {list(found)}; name one, as in "
                f"--answer-column answer.{next(iter(found), 'text')}"
            )
    return found if isinstance(found, list) else None if is_blank(answer) else answer
