"""Measures of how well confidences tell right answers from wrong ones."""

from stepdiv.metrics.answer_metrics import (
    auroc,
    auroc_interval,
    coverage_at_risk,
    ece,
    flawed_reasoning_recall,
    fpr_at_recall,
)
from stepdiv.metrics.judge_metrics import ccs, crs, css
from stepdiv.metrics.step_metrics import first_error_f1
from stepdiv.metrics.turn_metrics import info_ece, monotonicity

__all__ = [
    "auroc",
    "auroc_interval",
    "ccs",
    "coverage_at_risk",
    "crs",
    "css",
    "ece",
    "first_error_f1",
    "flawed_reasoning_recall",
    "fpr_at_recall",
    "info_ece",
    "monotonicity",
]
