"""Sends a request's spans to an OpenTelemetry collector. No span has any of the request's text.

A killed process never sends its open spans, and their children would be cut off from the trace.
Every service therefore passes on the `traceparent` that it was given, and the spans of routers and
workers all hang from the gateway's.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from splitserve.config import LogConfig
from splitserve.telemetry.spans import Attributes, FinishedSpan, SpanSink, TraceParent

# Unlike the module's own generator, this is not seeded by anyone.
_IDS = random.Random()


class Span:
    def __init__(self, sink: SpanSink | None, name: str, parent: TraceParent | None) -> None:
        self._sink = sink
        self._name = name
        self._parent = parent
        self._began_at = time.monotonic()
        # This is what the span's children name as their parent.
        self.own = parent
        if sink and parent:
            self.own = TraceParent(parent.trace_id, _IDS.getrandbits(64), parent.is_sampled)
        elif sink:
            trace_id = _IDS.getrandbits(128)
            self.own = TraceParent(trace_id, _IDS.getrandbits(64), sink.samples(trace_id))

    @property
    def is_recorded(self) -> bool:
        return bool(self._sink and self.own and self.own.is_sampled)

    def end(
        self, attributes: Attributes, error: str = "", times: tuple[float, float] | None = None
    ) -> None:
        """`times` are for a span that is made only once its work is over."""
        if self._sink and self.own and self.own.is_sampled:
            began_at, ended_at = times or (self._began_at, time.monotonic())
            self._sink.add(
                FinishedSpan(
                    self._name, self.own, self._parent, began_at, ended_at, attributes, error
                )
            )


class Tracer:
    """Without a sink, its spans record nothing and only pass their parents on."""

    def __init__(self, sink: SpanSink | None = None) -> None:
        self._sink = sink

    def start(self, name: str, parent: TraceParent | None) -> Span:
        return Span(self._sink, name, parent)


NO_TRACES = Tracer()


@asynccontextmanager
async def tracing(service: str, config: LogConfig) -> AsyncIterator[Tracer]:
    if not config.otlp_traces_endpoint:
        yield NO_TRACES
        return
    # The import is slow, and most processes do without it.
    from splitserve.telemetry.otlp import OtlpSink

    sink = OtlpSink(service, config.otlp_traces_endpoint)
    try:
        yield Tracer(sink)
    finally:
        await asyncio.to_thread(sink.close)
