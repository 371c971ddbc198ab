"""Judging a stream of queries, and the callers behind it."""
