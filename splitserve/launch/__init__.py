"""Starting and supervising processes, and checking a host."""
