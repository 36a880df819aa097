"""Reductions of logits: argument checks, the choice of a backend, and one file for each backend."""

from stepdiv.core.ops import reference
from stepdiv.core.ops.checks import whole_number
from stepdiv.core.ops.dispatch import BACKENDS, choose
from stepdiv.core.ops.layout import DTYPES, MEASURES, STATS
from stepdiv.core.ops.samples import peaked_logits

__all__ = [
    "BACKENDS",
    "DTYPES",
    "MEASURES",
    "STATS",
    "choose",
    "peaked_logits",
    "reference",
    "whole_number",
]
