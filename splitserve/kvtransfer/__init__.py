"""Moves KV blocks between workers: both ends of a lease, the layout mapping, and transports.

A lease is one gRPC call. The lender pins the blocks for as long as the call is open and announces
them with their checksums. The reader fetches their bytes through a transport, and uses them only
after the lender has confirmed that the pin held. A hand-off is a lease that computes first.
"""
