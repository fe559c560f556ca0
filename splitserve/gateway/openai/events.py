"""OpenAI's framing of a stream as server-sent events (SSE): unnamed JSON events, then [DONE]."""

import json
from collections.abc import Iterable

from splitserve.gateway.errors import Json

DONE_EVENT = b"data: [DONE]\n\n"

_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def encode_events(events: Iterable[Json]) -> bytes:
    return "".join([f"data: {_encode_json(event)}\n\n" for event in events]).encode()
