"""The result of watching one sequence, and its file format."""

from stepdiv.core.trace import container, departures, folder, palette, request_settings
from stepdiv.core.trace.container import replacing
from stepdiv.core.trace.display import (
    STEP_CONFIDENCE,
    extra_measures,
    marked_step,
    number,
    number_under,
    printable,
    shortened,
    shown_columns,
    spelled_out,
    step_confidences,
    uncertainty,
)
from stepdiv.core.trace.doubts import doubtful_span
from stepdiv.core.trace.packing import Arrays
from stepdiv.core.trace.pieces import pieces_of
from stepdiv.core.trace.spans import Span, last_fields, offsets, overlapping
from stepdiv.core.trace.storage import as_traces, in_batches, load, save, scan
from stepdiv.core.trace.trace import (
    Columns,
    Floats,
    Trace,
    has_logits,
    holds_digit,
    usable,
)
from stepdiv.core.trace.windows import window_means

__all__ = [
    "STEP_CONFIDENCE",
    "Arrays",
    "Columns",
    "Floats",
    "Span",
    "Trace",
    "as_traces",
    "bootstrap",
    "comparison",
    "container",
    "departures",
    "doubtful_span",
    "extra_measures",
    "folder",
    "has_logits",
    "holds_digit",
    "in_batches",
    "last_fields",
    "load",
    "marked_step",
    "number",
    "number_under",
    "offsets",
    "overlapping",
    "palette",
    "pieces_of",
    "printable",
    "replacing",
    "request_settings",
    "save",
    "scan",
    "shortened",
    "shown_columns",
    "signals",
    "spelled_out",
    "step_confidences",
    "trace_batch",
    "uncertainty",
    "usable",
    "window_means",
]
