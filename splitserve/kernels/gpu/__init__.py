"""The Triton backend. Modules under `source` run on the device; the rest launch and compile it."""
