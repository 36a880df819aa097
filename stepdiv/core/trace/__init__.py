"""The result of watching one sequence, and its file format."""

from stepdiv.core.trace import container, folder, palette
from stepdiv.core.trace.answers import (
    answer_span,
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
    uncertainty,
)
from stepdiv.core.trace.markers import KNOWN, after_thinking, find_thinking
from stepdiv.core.trace.numerals import CURRENCIES, NUMBER, NUMBER_WORDS, as_number, plain
from stepdiv.core.trace.packing import Arrays
from stepdiv.core.trace.pieces import pieces_of
from stepdiv.core.trace.spans import Span, offsets, overlapping
from stepdiv.core.trace.statements import boxed
from stepdiv.core.trace.storage import as_traces, in_batches, load, save, scan
from stepdiv.core.trace.trace import CUT_OFF, Columns, Trace, has_logits, holds_digit, usable
from stepdiv.core.trace.windows import window_means

__all__ = [
    "CURRENCIES",
    "CUT_OFF",
    "KNOWN",
    "NUMBER",
    "NUMBER_WORDS",
    "STEP_CONFIDENCE",
    "Arrays",
    "Columns",
    "Span",
    "Trace",
    "after_thinking",
    "answer_span",
    "as_number",
    "as_traces",
    "boxed",
    "container",
    "final_answer",
    "final_expression",
    "final_option",
    "final_words",
    "find_thinking",
    "folder",
    "has_logits",
    "holds_digit",
    "in_batches",
    "load",
    "number",
    "offsets",
    "overlapping",
    "palette",
    "phrases",
    "pieces_of",
    "plain",
    "printable",
    "replacing",
    "save",
    "scan",
    "shakiest_step",
    "shown_columns",
    "spelled_out",
    "stated_words",
    "step_confidences",
    "uncertainty",
    "usable",
    "window_means",
]
