"""The `splitserve` command: flags and printing only.

Slow imports wait until a command runs, so that a bad flag fails at once.
"""
