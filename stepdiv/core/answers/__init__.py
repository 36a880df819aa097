"""
Finds the answer in a text, and compares answers.

The modules that compare need `regex` and `dateutil`, so they are imported only by name.
"""

from stepdiv.core.answers.extraction import (
    answer_span,
    complete_statement,
    final_answer,
    final_expression,
    final_option,
    final_words,
    phrases,
    stated_words,
)
from stepdiv.core.answers.markers import KNOWN, after_thinking, find_thinking
from stepdiv.core.answers.numerals import CURRENCIES, NUMBER, NUMBER_WORDS, as_number, plain
from stepdiv.core.answers.statements import boxed

__all__ = [
    "CURRENCIES",
    "KNOWN",
    "NUMBER",
    "NUMBER_WORDS",
    "after_thinking",
    "answer_span",
    "as_number",
    "boxed",
    "complete_statement",
    "equivalence",
    "final_answer",
    "final_expression",
    "final_option",
    "final_words",
    "find_thinking",
    "grading",
    "phrases",
    "plain",
    "stated_words",
]
