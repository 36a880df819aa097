"""Measures of how well confidences tell right answers from wrong ones."""

from stepdiv.evaluation.metrics import auroc, auroc_interval, coverage_at_risk, ece, fpr_at_recall
from stepdiv.learn.steps import first_error_f1

__all__ = ["auroc", "auroc_interval", "coverage_at_risk", "ece", "first_error_f1", "fpr_at_recall"]
