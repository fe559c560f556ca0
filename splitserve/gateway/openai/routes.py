"""OpenAI's routes, and the two tokenizer routes that vLLM adds to them.

FastAPI publishes a route's name and docstring in the OpenAPI document.
"""

import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response

from splitserve.gateway.bodies import parse_body, takes_body
from splitserve.gateway.dialect import Dialect, read_bearer
from splitserve.gateway.errors import Json
from splitserve.gateway.fleet import served_models, unknown_model
from splitserve.gateway.openai.chat_requests import ChatBody, TokenizeBody
from splitserve.gateway.openai.errors import error_body
from splitserve.gateway.openai.replies import ChatWriter, CompletionWriter, Writer
from splitserve.gateway.openai.requests import CompletionBody, DetokenizeBody, GenerationBody
from splitserve.gateway.streaming import GenerationResponse
from splitserve.gateway.upstream import Routers
from splitserve.gateway.whole import json_response

_CHAT_PATH = "/v1/chat/completions"
_COMPLETIONS_PATH = "/v1/completions"
_MODELS_PATH = "/v1/models"
_TOKENIZE_PATH = "/tokenize"
_DETOKENIZE_PATH = "/detokenize"

AnyBody = TypeVar("AnyBody", bound=GenerationBody)


def _add_routes(app: FastAPI, routers: Routers) -> None:
    started_at = int(time.time())

    async def generate(
        request: Request, body_type: type[AnyBody], writer_type: Callable[[AnyBody], Writer]
    ) -> Response:
        def respond(body: AnyBody) -> Response:
            body.request_id = body.request_id or request.headers.get("x-request-id", "")
            return GenerationResponse(routers, body.to_grpc(), writer_type(body), body.stream)

        return await parse_body(request, body_type, respond)

    @app.post(_CHAT_PATH, openapi_extra=takes_body(ChatBody))
    async def chat(request: Request) -> Response:
        return await generate(request, ChatBody, ChatWriter)

    @app.post(_COMPLETIONS_PATH, openapi_extra=takes_body(CompletionBody))
    async def complete(request: Request) -> Response:
        return await generate(request, CompletionBody, CompletionWriter)

    @app.post(_TOKENIZE_PATH, openapi_extra=takes_body(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        router_request = await parse_body(request, TokenizeBody, TokenizeBody.to_grpc)
        reply = await routers.ask("Tokenize", router_request)
        count = len(reply.token_ids)
        body = {
            "tokens": iter(reply.token_ids),
            "count": count,
            "max_model_len": reply.max_model_len,
        }
        return json_response(body, reply.ByteSize(), routers.timeouts.unread_stream)

    @app.post(_DETOKENIZE_PATH, openapi_extra=takes_body(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        router_request = await parse_body(request, DetokenizeBody, DetokenizeBody.to_grpc)
        reply = await routers.ask("Detokenize", router_request)
        return json_response(
            {"prompt": reply.text}, reply.ByteSize(), routers.timeouts.unread_stream
        )

    async def describe_models() -> list[Json]:
        common = {"object": "model", "created": started_at, "owned_by": "splitserve"}
        return [
            {"id": name, **common, "max_model_len": model.max_model_len}
            for name, model in served_models(await routers.statuses()).items()
        ]

    @app.get(_MODELS_PATH)
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": await describe_models()})

    # A model's name may have slashes.
    @app.get(f"{_MODELS_PATH}/{{name:path}}")
    async def model(name: str) -> Response:
        if not name:
            return await models()
        for entry in await describe_models():
            if entry["id"] == name:
                return JSONResponse(entry)
        raise unknown_model(name, routers.discovery.links)


OPENAI = Dialect(
    add_routes=_add_routes,
    path_prefixes=(_CHAT_PATH, _COMPLETIONS_PATH, _MODELS_PATH, _TOKENIZE_PATH, _DETOKENIZE_PATH),
    generation_paths=(_CHAT_PATH, _COMPLETIONS_PATH),
    bodies=(ChatBody, CompletionBody, TokenizeBody, DetokenizeBody),
    read_authorization=read_bearer,
    error_body=error_body,
)
