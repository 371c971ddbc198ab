"""The jobs, each as a list of steps."""
