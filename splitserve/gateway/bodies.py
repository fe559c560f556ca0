"""Reads and checks JSON request bodies, for every dialect.

Routes call `parse_body` themselves, and do not leave it to FastAPI, so that a body's size is
limited and a large one is parsed off the event loop. The OpenAPI document must then be told of it.
"""

import asyncio
import codecs
from collections.abc import Iterable
from typing import TypeVar

import pydantic
from fastapi import FastAPI, Request
from pydantic.json_schema import models_json_schema
from starlette.requests import ClientDisconnect

from splitserve.errors import describe_invalid
from splitserve.gateway.errors import ApiError, Json

MAX_BODY_BYTES = 32 << 20

# Below this size, a thread costs more than the parsing.
_PARSE_INLINE_BYTES = 1 << 16
_SCHEMA_REFERENCE = "#/components/schemas/{model}"

ParsedBody = TypeVar("ParsedBody", bound=pydantic.BaseModel)


async def parse_body(request: Request, body_type: type[ParsedBody]) -> ParsedBody:
    data = await _read(request)
    if len(data) < _PARSE_INLINE_BYTES:
        return _parse(data, body_type)
    return await asyncio.to_thread(_parse, data, body_type)


def takes_body(body_type: type[pydantic.BaseModel]) -> Json:
    """The `openapi_extra` of a route that parses this body."""
    schema = {"$ref": _SCHEMA_REFERENCE.format(model=body_type.__name__)}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def add_body_schemas(app: FastAPI, body_types: Iterable[type[pydantic.BaseModel]]) -> None:
    """Adds the schemas that `takes_body` refers to. Routes added later are not documented."""
    _, schemas = models_json_schema(
        [(body_type, "validation") for body_type in body_types], ref_template=_SCHEMA_REFERENCE
    )
    components = app.openapi().setdefault("components", {})
    components.setdefault("schemas", {}).update(schemas["$defs"])


async def _read(request: Request) -> bytes:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_BODY_BYTES:
                raise ApiError(413, f"The request is larger than {MAX_BODY_BYTES >> 20} MiB.")
    except ClientDisconnect:
        raise ApiError(400, "The request's body was cut short.") from None
    return bytes(body)


def _parse(data: bytes, body_type: type[ParsedBody]) -> ParsedBody:
    try:
        return body_type.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
    except pydantic.ValidationError as error:
        problems = error.errors()
        location = problems[0]["loc"]
        param = str(location[0]) if location else None
        raise ApiError(400, f"{describe_invalid(problems)}.", param) from None
