"""The jobs that join a classifier to a detector: fit, check, evaluate and audit."""
