"""Frames a stream's JSON objects as server-sent events (SSE)."""

from collections.abc import Iterable

from splitserve.gateway.errors import Json
from splitserve.gateway.json_pieces import JsonWriter

_JSON = JsonWriter(ensure_ascii=True)


def encode_events(events: Iterable[Json]) -> bytes:
    return "".join([f"data: {_JSON.at_once(event)}\n\n" for event in events]).encode()


def encode_long_events(events: Iterable[Json]) -> bytes:
    """This is slower, but on a thread it lets others have the GIL."""
    pieces = []
    for event in events:
        pieces += [b"data: ", *_JSON.in_pieces(event), b"\n\n"]
    return b"".join(pieces)


def encode_named_events(events: Iterable[Json]) -> bytes:
    """Each event is named after its `type`."""
    frames = [f"event: {event['type']}\ndata: {_JSON.at_once(event)}\n\n" for event in events]
    return "".join(frames).encode()
