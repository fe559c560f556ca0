"""Runs workers' ranks on a Ray cluster. `worker.py` has the life cycle."""
