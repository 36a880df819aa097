"""Reads files of problems and logs, and writes tables."""
