"""Log lines, and the output that they go to."""
