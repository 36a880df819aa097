"""How good answers and confidences are: graders, metrics and cross-validation."""
