"""Runs the real gateway, routers and workers in the test's own process, over a made-up model.

`cluster.py` puts them together, and `services.py` has the faults that each can be given.
docs/testing.md has an example.
"""

from tests.support.harness.cluster import SHORT_TIMEOUTS, Harness

__all__ = ["SHORT_TIMEOUTS", "Harness"]
