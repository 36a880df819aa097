"""Finds the places where a response commits to an answer: boxes, tags and announcements."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from stepdiv.core.answers.markers import after_thinking

_LONGEST = 2000  # characters; a model that loops can write a line without end
_MOST = 50  # of the last statements that are looked at

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[(),]|\\q?quad|\\text\{|\}|\b(?:and|or)\b|\w+ ?=)*")
_TAGGED = re.compile(
    r"<(?:final_)?answer>((?:(?!<answer>).){0,2000}?)</(?:final_)?answer>"
    r"|<\|begin_of_box\|>(.{0,2000}?)<\|end_of_box\|>"
    r"""|["'](?:final_)?answer["']\s*:\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|\[(.{0,2000}?)\]|([^,}\n]*))""",
    re.IGNORECASE | re.DOTALL,
)
_NOUN = (
    r"answers?|(?:correct|right|best|final) (?:option|choice|response|result|letter)|antwort|lösung"
    r"|réponse|respuesta|resposta|risposta|antwoord|odpowiedź|jawaban\w*|ответ|उत्तर"
)
_VERB = r"is|are|(?:would|will|must|should) be|ist|lautet|est|es|é|è|adalah"
_CUE = re.compile(
    # "####" is GSM8K's mark before a number or a last line, and otherwise Markdown's heading.
    r"(?:####(?=[^\n]{0,300}+\s*+\Z| ?[-$]*\d[\d.,/%]*[ \t\r]*$)|^A:"
    rf"|(?i:\b(?:{_NOUN})(?: (?:choice|option|final\w*|correct\w*|here|to (?:th\w+|your) \w+))?"
    rf"[*_}}]*(?: ?[:：=]|,? (?:{_VERB})\b|(?<=ответ) —|[ \t]*$))"
    r"|(?:答案|答え|正解|정답|답)(?:应该|应)?[是为為选は은:：]|故选|答[:：]"
    r")(?:[ \t*_:：]|,? (?:therefore|thus|then|simply|indeed|clearly)\b,?|\}(?=\s*[\\\d]))*",
    re.MULTILINE,
)
# In ASCII, every statement has one of these, and they are found many times sooner.
_MAY_STATE = re.compile("answer|box|####|a:|option|choice|res[pu]|letter|antwo|rispo|jawab")
_UNCOMMITTED = re.compile(
    r"\b(?:if|whether|unless|suppose|assume)\b[^.,:\n]{0,30}\Z", re.IGNORECASE
)
_NO_ANSWER = re.compile(
    r"(?:not|n't|(?:in)?correct|right|wrong|reasonable|consistent|verified|confirmed)\b(?!ly)"
    r"|(?:as follows|below|given by)\W*$"
)
_NEXT_QUESTION = re.compile(r"^[#*\s]{0,9}(?:Question|Q|Problem|User|Human)(?: ?\d+)?\**:", re.M)


class Statement(NamedTuple):
    start: int
    text: str
    marked: bool
    """Whether the response says where it ends, as a box or a tag does."""


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[start : start + _LONGEST]):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return start + brace.start()
    return None


def _boxes(text: str) -> Iterator[Statement]:
    """Boxes side by side, as for two roots, are one statement."""
    run, start, end = list[str](), 0, 0
    for opening in list(_BOX.finditer(text))[-_MOST:]:
        if (close := _closing_brace(text, opening.end())) is None:
            continue
        between = text[end : opening.start()]
        beside = opening.start() >= end and re.search(r"[,;]|\b(?:and|or)\b", between)
        if not (run and beside and len(between) < 60 and _BETWEEN_BOXES.fullmatch(between)):
            run = []
        start, end = opening.start(), close + 1
        if content := text[opening.end() : close].strip():
            run.append(content)
            yield Statement(start, ", ".join(dict.fromkeys(run)), True)


def boxed(text: str) -> str | None:
    """What the last `\\boxed{…}` holds."""
    return next((box.text for box in reversed([*_boxes(text)])), None)


def _announced(text: str) -> Iterator[Statement]:
    for cue in list(_CUE.finditer(text))[-_MOST:]:
        rest = text[cue.end() : cue.end() + _LONGEST]
        doubted = _UNCOMMITTED.search(text[max(0, cue.start() - 50) : cue.start()])
        if rest.strip() and not doubted and not _NO_ANSWER.match(rest.partition("\n")[0]):
            yield Statement(cue.start(), rest, False)


def all_statements(text: str) -> list[Statement]:
    if not _MAY_STATE.search(text.lower()) and text.isascii():
        return []
    tagged = [
        Statement(match.start(), content.strip(), True)
        for match in list(_TAGGED.finditer(text))[-_MOST:]
        if (content := match[match.lastindex or 0]).strip()
    ]
    return sorted([*tagged, *_boxes(text), *_announced(text)])


@lru_cache(8)  # grading asks several times, and again for each accepted answer
def read_response(text: str) -> tuple[str, tuple[Statement, ...]]:
    """
    The text that answers the question, and its statements, the last first.

    That leaves out the thinking, and the further questions that a base model makes up and answers.
    """
    text = after_thinking(text)
    statements = all_statements(text)
    following = _NEXT_QUESTION.search(text)
    if following and statements and statements[0].start < following.start():
        text = text[: following.start()]
        statements = all_statements(text)
    return text, tuple(reversed(statements))
