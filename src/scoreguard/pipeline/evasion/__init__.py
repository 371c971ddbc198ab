"""Attacks on the classifier and its detector together, for the audit."""
