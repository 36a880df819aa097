"""From a file of problems to a run folder."""
