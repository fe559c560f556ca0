"""Bounds on the scratch that the Triton kernels allocate, which the planner counts too."""

# An indexer holds this many scores at once while it selects entries.
INDEX_SCORES = 1 << 25
# Expanded attention expands this many keys at once.
EXPANDED_KEYS = 4096
