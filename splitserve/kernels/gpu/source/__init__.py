"""Triton kernels.

Every row or block index is widened to 64 bits before it meets a stride. Upper-case arguments are
fixed at compile time; those that end in 2 are a size rounded up to a power of two.
"""
