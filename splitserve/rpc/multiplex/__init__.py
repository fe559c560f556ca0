"""Carries many server-streaming calls on one gRPC stream. See multiplex.proto.

A gRPC message costs more than all other work on a token, so whatever is ready leaves in one. Each
call has flow control of its own, so a slow reader holds up no other and costs bounded memory.

A call opens with a frame that has its request, and perhaps metadata and a timeout. The server
sends replies while it has credit, and the caller sends credit as it reads them. The call is over
when the server sends its end, the caller cancels it, its deadline passes, or the stream is lost.
"""

from splitserve.rpc.multiplex.caller import MultiplexCaller, MultiplexedCall
from splitserve.rpc.multiplex.service import MultiplexService, derive_from_shared
from splitserve.rpc.multiplex.sharing import SharedPart

__all__ = [
    "MultiplexCaller",
    "MultiplexService",
    "MultiplexedCall",
    "SharedPart",
    "derive_from_shared",
]
