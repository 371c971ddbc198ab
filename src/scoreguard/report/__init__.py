"""Self-contained HTML from metrics."""
