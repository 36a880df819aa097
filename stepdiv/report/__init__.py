"""A run's figures, and the page that shows them with its traces."""

from stepdiv.report.page import write_report

__all__ = ["write_report"]
