"""Reads and checks JSON request bodies, for every dialect.

Routes call `parse_body` themselves, and do not leave it to FastAPI, so that a body is held to the
limits and a large one is handled off the event loop. The OpenAPI document must then be told of it.
"""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import pydantic
from fastapi import FastAPI, Request
from pydantic.json_schema import models_json_schema
from starlette.requests import ClientDisconnect

from splitserve.errors import InvalidRequestError, describe_invalid
from splitserve.gateway.errors import ApiError, Json
from splitserve.rpc import limits
from splitserve.rpc.offload import INLINE_BYTES, offload
from splitserve.rpc.sizes import JsonCounts

# Every list and dict of a body has this annotation, or each bad element would get its own error.
FAIL_FAST = pydantic.Field(fail_fast=True)

_SCHEMA_REFERENCE = "#/components/schemas/{model}"
_ESCAPED_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
# The parser joins a whole pair, so any surrogate that is left is half of one.
_SURROGATE = re.compile("[\ud800-\udfff]")

ParsedBody = TypeVar("ParsedBody", bound=pydantic.BaseModel)
Translated = TypeVar("Translated")


async def parse_body(
    request: Request, body_type: type[ParsedBody], translate: Callable[[ParsedBody], Translated]
) -> Translated:
    """Returns what `translate` makes of the body. For a large body, that runs on a thread."""
    data = await _read(request)
    try:
        return await offload(len(data), lambda: translate(_validate(_load(data), body_type)))
    except InvalidRequestError as error:
        raise ApiError(400, str(error)) from None
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None


def at_most(limit: limits.Limit) -> pydantic.BeforeValidator:
    """Annotates a list or a dict whose length is checked before any of its elements is."""

    def check_length(value: Any) -> Any:
        if isinstance(value, list | dict):
            limit.check(len(value))
        return value

    return pydantic.BeforeValidator(check_length)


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


async def _read(request: Request) -> bytearray:
    body = bytearray()
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > limits.BODY_BYTES.most:
                raise ApiError(413, limits.BODY_BYTES.refusal)
    except ClientDisconnect:
        raise ApiError(400, "The request's body was cut short.") from None
    return body


def _load(data: bytearray) -> Any:
    """Empties `data`, so that a large body is in memory in one form fewer."""
    if len(data) >= INLINE_BYTES:
        JsonCounts().add(data)
    has_surrogates = _ESCAPED_SURROGATE.search(data) is not None
    try:
        text = data.decode("utf-8-sig")
        data.clear()
        value = json.loads(text)
    except ValueError as error:
        raise ApiError(400, f"Invalid JSON: {error}.") from None
    del text
    return _with_whole_characters(value) if has_surrogates else value


def _with_whole_characters(value: Any) -> Any:
    """JavaScript cuts an emoji in half when it shortens a string. Each half becomes U+FFFD."""
    if isinstance(value, str) and not value.isascii():
        return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value)
    if isinstance(value, list):
        return [_with_whole_characters(item) for item in value]
    if isinstance(value, dict):
        return {
            _with_whole_characters(key): _with_whole_characters(item) for key, item in value.items()
        }
    return value


def _validate(value: Any, body_type: type[ParsedBody]) -> ParsedBody:
    try:
        return body_type.model_validate(value)
    except pydantic.ValidationError as error:
        problems = error.errors()
        location = problems[0]["loc"]
        param = str(location[0]) if location else None
        raise ApiError(400, f"{describe_invalid(problems)}.", param) from None
