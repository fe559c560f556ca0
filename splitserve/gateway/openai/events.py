"""OpenAI's framing of a stream as server-sent events (SSE): unnamed JSON events, then [DONE]."""

from collections.abc import Iterable

from splitserve.gateway.errors import Json
from splitserve.gateway.json_pieces import JsonWriter

DONE_EVENT = b"data: [DONE]\n\n"

_JSON = JsonWriter(ensure_ascii=True)


def encode_events(events: Iterable[Json]) -> bytes:
    return "".join([f"data: {_JSON.at_once(event)}\n\n" for event in events]).encode()


def encode_long_events(events: Iterable[Json]) -> bytes:
    """This is slower, but on a thread it lets others have the GIL."""
    pieces = []
    for event in events:
        pieces += [b"data: ", *_JSON.in_pieces(event), b"\n\n"]
    return b"".join(pieces)
