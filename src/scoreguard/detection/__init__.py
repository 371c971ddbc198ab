"""Everything that works from scores alone. Nothing here imports torch."""
