"""How good answers and confidences are: metrics, cross-validation and studies."""
