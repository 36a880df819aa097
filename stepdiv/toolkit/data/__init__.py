"""Files of problems, their answers, and grading."""
