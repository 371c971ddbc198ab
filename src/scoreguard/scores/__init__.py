"""The score table, its provenance, and the readers of tables that users bring. No torch."""
