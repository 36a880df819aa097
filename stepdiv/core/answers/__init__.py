"""
Finds the answer in a text, and compares answers.

The modules that compare need `regex` and `dateutil`, so they are imported only by name.
"""

from stepdiv.core.answers.extraction import answer_span, final_answer, final_words
from stepdiv.core.answers.markers import KNOWN, after_thinking, find_thinking
from stepdiv.core.answers.numerals import CURRENCIES, NUMBER, as_number, plain

__all__ = [
    "CURRENCIES",
    "KNOWN",
    "NUMBER",
    "after_thinking",
    "answer_span",
    "as_number",
    "equivalence",
    "final_answer",
    "final_words",
    "find_thinking",
    "grading",
    "plain",
    "words",
]
