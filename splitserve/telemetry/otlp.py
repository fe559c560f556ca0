"""Exports spans over OTLP, in batches, on a thread of its own."""

import logging
import os
import threading
import time
from collections import deque
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import DEFAULT_ON, Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags

from splitserve import __version__
from splitserve.telemetry.spans import FinishedSpan, new_span_id

log = logging.getLogger(__name__)

_BATCH_SECONDS = 2
_BATCH_SPANS = 512
# While the collector is away, only the latest spans are kept.
_MOST_WAITING_SPANS = 8192
_EXPORT_SECONDS = 5
_CLOSING_SECONDS = 1
_HTTP_PATH = "/v1/traces"
_SCOPE = InstrumentationScope("splitserve", __version__)
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_NO_ERROR = Status()
# OpenTelemetry has its own names for these facts. The others get the prefix "splitserve.".
_STANDARD_NAMES = {
    "route": "http.route",
    "status": "http.response.status_code",
    "prompt_tokens": "gen_ai.usage.input_tokens",
    "completion_tokens": "gen_ai.usage.output_tokens",
    "request": "gen_ai.request.id",
    "model": "gen_ai.response.model",
}


class _SoleResource(Resource):
    """The exporter hashes each span's resource, and the SDK's own hash writes it out as JSON."""

    __hash__ = object.__hash__


class OtlpSink:
    """A request's own thread only queues a tuple, where the SDK's tracer would build the span."""

    def __init__(self, service: str, endpoint: str) -> None:
        self._endpoint = endpoint
        self._exporter = _make_exporter(endpoint)
        name = os.environ.get("OTEL_SERVICE_NAME", "splitserve")
        names = {SERVICE_NAME: f"{name}-{service}", SERVICE_VERSION: __version__}
        self._resource = _SoleResource(Resource.create(names).attributes)
        # The provider reads OTEL_TRACES_SAMPLER.
        self._sampler = TracerProvider(shutdown_on_exit=False).sampler
        self._waiting: deque[FinishedSpan] = deque(maxlen=_MOST_WAITING_SPANS)
        self._is_closing = threading.Event()
        self._is_failing = False
        # The exporter would log every attempt to reach a collector that is away.
        logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
        self._thread = threading.Thread(target=self._run, name="traces", daemon=True)
        self._thread.start()

    def samples(self, trace_id: int) -> bool:
        return self._sampler is DEFAULT_ON or (
            self._sampler.should_sample(None, trace_id, "").decision is Decision.RECORD_AND_SAMPLE
        )

    def add(self, span: FinishedSpan) -> None:
        self._waiting.append(span)

    def close(self) -> None:
        """Sends what is left, unless that takes long."""
        self._is_closing.set()
        self._thread.join(_CLOSING_SECONDS)
        self._exporter.shutdown()

    def _run(self) -> None:
        is_closing = False
        while not is_closing:
            is_closing = self._is_closing.wait(_BATCH_SECONDS)
            while self._waiting and self._export_batch():
                if len(self._waiting) < _BATCH_SPANS and not is_closing:
                    break

    def _export_batch(self) -> bool:
        count = min(len(self._waiting), _BATCH_SPANS)
        epoch = time.time() - time.monotonic()
        spans = [self._as_sdk_span(self._waiting.popleft(), epoch) for _ in range(count)]
        is_sent = self._exporter.export(spans) is SpanExportResult.SUCCESS
        if not (is_sent or self._is_failing or self._is_closing.is_set()):
            log.warning("The collector at %s takes no traces, so they are dropped.", self._endpoint)
        self._is_failing = not is_sent
        return is_sent

    def _as_sdk_span(self, span: FinishedSpan, epoch: float) -> ReadableSpan:
        trace = span.own or span.parent
        assert trace
        trace_id = trace.trace_id
        return ReadableSpan(
            name=span.name,
            context=_context(trace_id, span.own.span_id if span.own else new_span_id()),
            parent=_context(trace_id, span.parent.span_id) if span.parent else None,
            resource=self._resource,
            attributes={
                _STANDARD_NAMES.get(name, f"splitserve.{name}"): value
                for name, value in span.attributes.items()
            },
            kind=SpanKind.SERVER,
            status=Status(StatusCode.ERROR, span.error) if span.error else _NO_ERROR,
            start_time=round(1e9 * (epoch + span.began_at)),
            end_time=round(1e9 * (epoch + span.ended_at)),
            instrumentation_scope=_SCOPE,
        )


def _context(trace_id: int, span_id: int) -> SpanContext:
    return SpanContext(trace_id, span_id, is_remote=False, trace_flags=_SAMPLED)


def _make_exporter(endpoint: str) -> SpanExporter:
    """As in vLLM, the protocol is gRPC unless a variable says HTTP. So does HTTP's usual path."""
    url = urlsplit(endpoint if "://" in endpoint else f"http://{endpoint}")
    url = url._replace(scheme="https" if url.scheme == "https" else "http")
    general_protocol = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", general_protocol)
    if protocol.startswith("http") or url.path.endswith(_HTTP_PATH):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        url = url._replace(path=url.path.rstrip("/") or _HTTP_PATH)
        return over_http.OTLPSpanExporter(url.geturl(), timeout=_EXPORT_SECONDS)

    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(url.geturl(), timeout=_EXPORT_SECONDS)
