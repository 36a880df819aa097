"""The result of watching one sequence, and its file format."""
