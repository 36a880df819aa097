"""The result of watching one sequence, and its file format."""

from stepdiv.core.trace import container, folder, palette
from stepdiv.core.trace.answers import (
    final_answer,
    final_expression,
    final_option,
    final_words,
    phrases,
    stated_words,
)
from stepdiv.core.trace.container import replacing
from stepdiv.core.trace.display import (
    STEP_CONFIDENCE,
    number,
    printable,
    shakiest_step,
    shown_columns,
    spelled_out,
    step_confidences,
)
from stepdiv.core.trace.markers import after_thinking
from stepdiv.core.trace.numerals import CURRENCIES, NUMBER, NUMBER_WORDS, as_number, plain
from stepdiv.core.trace.packing import Arrays
from stepdiv.core.trace.pieces import pieces_of
from stepdiv.core.trace.statements import boxed
from stepdiv.core.trace.storage import as_traces, load, save
from stepdiv.core.trace.trace import CUT_OFF, Columns, Trace, holds_digit, usable
from stepdiv.core.trace.windows import window_means

__all__ = [
    "CURRENCIES",
    "CUT_OFF",
    "NUMBER",
    "NUMBER_WORDS",
    "STEP_CONFIDENCE",
    "Arrays",
    "Columns",
    "Trace",
    "after_thinking",
    "as_number",
    "as_traces",
    "boxed",
    "container",
    "final_answer",
    "final_expression",
    "final_option",
    "final_words",
    "folder",
    "holds_digit",
    "load",
    "number",
    "palette",
    "phrases",
    "pieces_of",
    "plain",
    "printable",
    "replacing",
    "save",
    "shakiest_step",
    "shown_columns",
    "spelled_out",
    "stated_words",
    "step_confidences",
    "usable",
    "window_means",
]
