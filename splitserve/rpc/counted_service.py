"""Serves the gRPC services that clients can reach, so that wire.py parses their requests.

The generated `add_..._to_server` would parse any request at once, on the event loop.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from splitserve.errors import InvalidRequestError
from splitserve.rpc.wire import parse_counted, parse_request

_Method = Callable[[Any, Any], Awaitable[Any]]

# The keys say whether a method's requests and its replies are streams.
_HANDLER_MAKERS: dict[tuple[bool, bool], Any] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def add_counted_service(servicer: object, descriptor: Any, server: grpc.aio.Server) -> None:
    """`descriptor` is that of the service, from its generated module."""
    handlers = {}
    for method in descriptor.methods:
        make_handler = _HANDLER_MAKERS[method.client_streaming, method.server_streaming]
        handlers[method.name] = make_handler(
            _parsing_first(getattr(servicer, method.name), method),
            response_serializer=GetMessageClass(method.output_type).SerializeToString,
        )
    service = grpc.method_handlers_generic_handler(descriptor.full_name, handlers)
    server.add_generic_rpc_handlers([service])


def _parsing_first(serve: _Method, method: Any) -> _Method:
    request_type = GetMessageClass(method.input_type)

    async def parse_and_serve(received: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
        try:
            if method.client_streaming:
                return await serve(_parse_each(request_type, received), context)
            return await serve(await parse_request(request_type, received), context)
        except InvalidRequestError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

    return parse_and_serve


async def _parse_each(
    request_type: type[Message], received: AsyncIterator[bytes]
) -> AsyncIterator[Message]:
    async for data in received:
        # A stream carries other clients' calls too, so it cannot wait its turn for a thread.
        yield parse_counted(request_type, data)
