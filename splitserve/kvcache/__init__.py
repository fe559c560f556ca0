"""The paged KV cache: what a model stores, which blocks hold what, and their memory."""
