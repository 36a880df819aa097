"""Adapters that feed a tracker from the libraries that run models."""
