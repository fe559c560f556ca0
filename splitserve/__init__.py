"""Serve DeepSeek-style models with prefill and decode apart.

The public Python surface is `__version__`, `splitserve.client`, and the gRPC messages and stubs in
`splitserve.v1`. Every other module is internal.
"""

__version__ = "0.1.0"
