"""Triton kernels.

Arguments in upper case are fixed at compile time, and come after the others. Those that end in 2
are a size rounded up to a power of two, and M, N and K are the sides of a tile. Every row or block
index is widened to 64 bits before it meets a stride.
"""
