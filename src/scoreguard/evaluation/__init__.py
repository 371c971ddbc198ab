"""Measuring a detector: rates, metrics and the audit."""
