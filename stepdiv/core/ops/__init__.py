"""Reductions of logits: argument checks, the choice of a backend, and one file for each backend."""
