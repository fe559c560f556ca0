"""Sends a request's spans to an OpenTelemetry collector. No span has any of the request's text.

A killed process never sends its open spans, and their children would be cut off from the trace.
Every service therefore passes on the `traceparent` that it was given, and the spans of routers and
workers all hang from the gateway's.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from splitserve.config import LogConfig
from splitserve.telemetry.spans import Attributes, FinishedSpan, SpanSink, TraceParent, new_trace_id


class Tracer:
    """Without a sink, it records nothing and only passes parents on."""

    def __init__(self, sink: SpanSink | None = None) -> None:
        self._sink = sink

    def name_span(self, parent: TraceParent | None) -> TraceParent | None:
        """Names a span that others will go under. Without a parent, it begins a trace."""
        if not self._sink:
            return parent
        if parent:
            return TraceParent.new(parent.trace_id, parent.is_sampled)
        trace_id = new_trace_id()
        return TraceParent.new(trace_id, self._sink.samples(trace_id))

    def record(
        self,
        name: str,
        parent: TraceParent | None,
        began_at: float,
        attributes: Attributes,
        *,
        error: str = "",
        ended_at: float | None = None,
        own: TraceParent | None = None,
    ) -> None:
        """Sends a span whose work is over. `own` is from `name_span`, if the span has children."""
        trace = own or parent
        if self._sink and trace and trace.is_sampled:
            ended_at = ended_at or time.monotonic()
            self._sink.add(FinishedSpan(name, parent, own, began_at, ended_at, attributes, error))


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
