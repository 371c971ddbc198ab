"""Classifiers in: loading them, reading their outputs, and running them quickly."""
