"""How well confidences predict: cross-validation beside the baselines, and ways of voting."""
