"""Uncertainty estimators: judges, self-consistency, trained heads and tags."""
