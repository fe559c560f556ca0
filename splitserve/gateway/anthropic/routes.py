"""Anthropic's routes.

FastAPI publishes a route's name and docstring in the OpenAPI document.
"""

from collections.abc import Mapping

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response

from splitserve.gateway.anthropic.errors import error_body
from splitserve.gateway.anthropic.replies import MessageWriter
from splitserve.gateway.anthropic.requests import CountTokensBody, MessagesBody
from splitserve.gateway.bodies import parse_body, takes_body
from splitserve.gateway.dialect import Dialect, read_bearer
from splitserve.gateway.streaming import GenerationResponse
from splitserve.gateway.upstream import Routers

_MESSAGES_PATH = "/v1/messages"


def _add_routes(app: FastAPI, routers: Routers) -> None:
    def respond(body: MessagesBody) -> Response:
        return GenerationResponse(routers, [body.to_grpc()], MessageWriter(body), body.stream)

    @app.post(_MESSAGES_PATH, openapi_extra=takes_body(MessagesBody))
    async def messages(request: Request) -> Response:
        return await parse_body(request, MessagesBody, respond)

    @app.post(f"{_MESSAGES_PATH}/count_tokens", openapi_extra=takes_body(CountTokensBody))
    async def count_tokens(request: Request) -> Response:
        router_request = await parse_body(request, CountTokensBody, CountTokensBody.to_grpc)
        reply = await routers.ask("Tokenize", router_request)
        return JSONResponse({"input_tokens": len(reply.token_ids)})


def _read_authorization(headers: Mapping[bytes, bytes]) -> bytes | None:
    """A client that was given a token for this server may still send its key for another."""
    key = headers.get(b"x-api-key")
    return read_bearer(headers) or (key and b"Bearer " + key)


ANTHROPIC = Dialect(
    add_routes=_add_routes,
    path_prefixes=(_MESSAGES_PATH,),
    generation_paths=(_MESSAGES_PATH,),
    bodies=(MessagesBody, CountTokensBody),
    read_authorization=_read_authorization,
    error_body=error_body,
)
