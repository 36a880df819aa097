"""A run's figures, and the page that shows them with its traces."""
