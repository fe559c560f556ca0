"""What a span is made of, and how one service names it to another."""

import random
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

TRACEPARENT_KEY = "traceparent"

Attributes = Mapping[str, str | int | float]

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
# Unlike the module's own generator, this is not seeded by anyone.
_IDS = random.Random()


def new_trace_id() -> int:
    return _IDS.getrandbits(128)


def new_span_id() -> int:
    return _IDS.getrandbits(64)


class TraceParent(str):
    """The span under which others go, as W3C's Trace Context writes it.

    It stays text, because most services only pass it on.
    """

    @classmethod
    def parse(cls, text: object) -> Self | None:
        """The standard has a malformed value ignored."""
        return cls(text) if isinstance(text, str) and _TRACEPARENT.fullmatch(text) else None

    @classmethod
    def of_call(cls, context: Any) -> Self | None:
        return cls.parse(dict(context.invocation_metadata() or ()).get(TRACEPARENT_KEY))

    @classmethod
    def new(cls, trace_id: int, is_sampled: bool) -> Self:
        return cls(f"00-{trace_id:032x}-{new_span_id():016x}-{is_sampled:02x}")

    @property
    def trace_hex(self) -> str:
        return self[3:35]

    @property
    def trace_id(self) -> int:
        return int(self.trace_hex, 16)

    @property
    def span_id(self) -> int:
        return int(self[36:52], 16)

    @property
    def is_sampled(self) -> bool:
        """The flag is the lowest bit of the last digit."""
        return self[-1] in "13579bdf"


def metadata_of(parent: TraceParent | None) -> tuple[tuple[str, str], ...]:
    return ((TRACEPARENT_KEY, parent),) if parent else ()


class FinishedSpan(NamedTuple):
    """Times are by `time.monotonic`."""

    name: str
    parent: TraceParent | None
    # Only a span that may have children has its own id by now.
    own: TraceParent | None
    began_at: float
    ended_at: float
    attributes: Attributes
    error: str


class SpanSink(Protocol):
    def samples(self, trace_id: int) -> bool:
        """Whether a trace that begins here is sent."""

    def add(self, span: FinishedSpan) -> None:
        """Never blocks."""
