"""What the gateway needs to know of an API dialect, such as OpenAI's.

A dialect is a folder that makes one `Dialect`, and an entry in `DIALECTS` in app.py. Its routes
have `parse_body` read their bodies and turn them into GenerateRequests, and answer with a
`GenerationResponse` and a `ReplyWriter` of their own. In that way all dialects share the key
check, the limits on bodies, streaming and failover.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pydantic
from fastapi import FastAPI

from splitserve.gateway.errors import ApiError, Json
from splitserve.gateway.upstream import Routers


@dataclass(frozen=True)
class Dialect:
    add_routes: Callable[[FastAPI, Routers], None]
    # A request whose path starts with one of these has its key read, and its errors worded, by
    # this dialect.
    path_prefixes: tuple[str, ...]
    # These routes generate text, so each request to them gets a line in the log.
    generation_paths: tuple[str, ...]
    # The OpenAPI document describes these request bodies.
    bodies: tuple[type[pydantic.BaseModel], ...]
    # This finds the key among a request's headers, and returns it as "Bearer KEY".
    read_authorization: Callable[[Mapping[bytes, bytes]], bytes | None]
    error_body: Callable[[ApiError], Json]


def read_bearer(headers: Mapping[bytes, bytes]) -> bytes | None:
    return headers.get(b"authorization")


def dialect_of(path: str, dialects: Sequence[Dialect]) -> Dialect:
    """The dialect that a path belongs to, or the first if it belongs to none."""
    for dialect in dialects:
        if path.startswith(dialect.path_prefixes):
            return dialect
    return dialects[0]
