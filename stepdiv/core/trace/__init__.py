"""The result of watching one sequence, and its file format."""

from stepdiv.core.trace import container, folder, palette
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
from stepdiv.core.trace.packing import Arrays
from stepdiv.core.trace.pieces import pieces_of
from stepdiv.core.trace.storage import as_traces, load, save
from stepdiv.core.trace.trace import CUT_OFF, Columns, Trace, holds_digit, usable
from stepdiv.core.trace.windows import window_means

__all__ = [
    "CUT_OFF",
    "STEP_CONFIDENCE",
    "Arrays",
    "Columns",
    "Trace",
    "as_traces",
    "container",
    "folder",
    "holds_digit",
    "load",
    "number",
    "palette",
    "pieces_of",
    "printable",
    "replacing",
    "save",
    "shakiest_step",
    "shown_columns",
    "spelled_out",
    "step_confidences",
    "usable",
    "window_means",
]
