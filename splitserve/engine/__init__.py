"""Decides what each step computes, for prefill and decode alike. It never imports torch.

A step advances each sequence's computed tokens toward its known ones, so chunked prefill, prefix
hits and decoding are one operation. Code outside this package talks only to `Engine`.
"""
