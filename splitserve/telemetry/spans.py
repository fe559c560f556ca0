"""What a span is made of, and how one service names it to another."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

TRACEPARENT_KEY = "traceparent"

Attributes = Mapping[str, str | int | float]

_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})")


class TraceParent(NamedTuple):
    """The span under which others go, as W3C's Trace Context names it."""

    trace_id: int
    span_id: int
    is_sampled: bool

    @classmethod
    def parse(cls, text: object) -> Self | None:
        """The standard has a malformed value ignored."""
        match = _TRACEPARENT.fullmatch(text) if isinstance(text, str) else None
        return (
            cls(int(match[1], 16), int(match[2], 16), int(match[3], 16) % 2 == 1) if match else None
        )

    @classmethod
    def of_call(cls, context: Any) -> Self | None:
        return cls.parse(dict(context.invocation_metadata() or ()).get(TRACEPARENT_KEY))

    def __str__(self) -> str:
        return f"00-{self.trace_id:032x}-{self.span_id:016x}-{self.is_sampled:02x}"


def metadata_of(parent: TraceParent | None) -> tuple[tuple[str, str], ...]:
    return ((TRACEPARENT_KEY, str(parent)),) if parent else ()


class FinishedSpan(NamedTuple):
    """Times are by `time.monotonic`."""

    name: str
    own: TraceParent
    parent: TraceParent | None
    began_at: float
    ended_at: float
    attributes: Attributes
    error: str


class SpanSink(Protocol):
    def samples(self, trace_id: int) -> bool:
        """Whether a trace that begins here is sent."""

    def add(self, span: FinishedSpan) -> None:
        """Never blocks."""
