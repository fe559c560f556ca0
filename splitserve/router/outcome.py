"""What is said of a request once it has ended, in its log line and in its span.

Neither has any text of the request's, nor a message that might quote some.
"""

import logging
import time
from dataclasses import dataclass, field

import grpc

from splitserve.router.accounts import Account
from splitserve.router.generation import Generation
from splitserve.rpc.calls import CallError
from splitserve.rpc.messages import to_json
from splitserve.telemetry.logs import log_request
from splitserve.telemetry.spans import TraceParent
from splitserve.telemetry.traces import Tracer
from splitserve.v1.router_pb2 import GenerateRequest

log = logging.getLogger(__name__)

_REJECTIONS = (
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)
# The log line's other facts are plain from the workers' spans, and each attribute costs time.
_SPAN_FACTS = (
    "outcome",
    "tenant",
    "prompt_tokens",
    "completion_tokens",
    "cached_tokens",
    "ttft_ms",
)

Facts = dict[str, str | int | float]


@dataclass(eq=False)
class OpenRequest:
    request: GenerateRequest
    callers_span: TraceParent | None
    # The router's own span is named only if it begins the trace.
    root_span: TraceParent | None
    arrived_at: float = field(default_factory=time.monotonic)
    first_token_seconds: float | None = None
    account: Account | None = None
    generation: Generation | None = None

    @property
    def trace_parent(self) -> TraceParent | None:
        """The spans of the workers go under this."""
        return self.callers_span or self.root_span

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.arrived_at

    def outcome(self, failure: CallError | None) -> str:
        if failure:
            return "rejected" if failure.code in _REJECTIONS else "failed"
        # A caller that hangs up on the last reply has not cancelled anything.
        return "finished" if self.generation and self.generation.is_complete else "cancelled"

    def report(self, failure: CallError | None, model: str, tracer: Tracer) -> None:
        request_id = self.request.request_id
        facts = self._facts(failure)
        if not (trace := self.trace_parent):
            log_request(log, request_id, **facts)
            return
        log_request(log, request_id, **facts, trace=trace.trace_hex)
        attributes = {name: facts[name] for name in _SPAN_FACTS if name in facts}
        attributes |= {"request": request_id, "model": model}
        error = failure.code.name if failure else ""
        tracer.record(
            "router",
            self.callers_span,
            self.arrived_at,
            attributes,
            error=error,
            own=self.root_span,
        )

    def _facts(self, failure: CallError | None) -> Facts:
        facts: Facts = {"outcome": self.outcome(failure), "seconds": round(self.seconds, 3)}
        if failure:
            facts["code"] = failure.code.name
        if generation := self.generation:
            facts |= to_json(generation.usage) | {
                "prefill": generation.trace.prefill_worker or "none",
                "decode": generation.trace.decode_worker or "none",
                "failovers": generation.trace.failovers,
            }
        if self.account and self.account.name:
            facts["tenant"] = self.account.name
        if generation and self.first_token_seconds is not None:
            facts["ttft_ms"] = round(1000 * self.first_token_seconds, 1)
            for stage in ("queue", "prefill", "transfer", "decode"):
                facts[f"{stage}_ms"] = round(getattr(generation.trace.timings_ms, stage), 1)
        return facts
