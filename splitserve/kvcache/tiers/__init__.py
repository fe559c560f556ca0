"""Slower and larger stores of cache blocks: host memory, and a folder that workers may share."""
