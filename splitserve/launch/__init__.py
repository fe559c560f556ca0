"""Starts and supervises processes, and does what comes before a start: checks, plans, compiles."""
