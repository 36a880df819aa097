"""From traces to predictions, by scikit-learn's conventions."""
