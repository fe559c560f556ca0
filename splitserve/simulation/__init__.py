"""Runs the real scheduler and routing policy on simulated time, to size a cluster."""
