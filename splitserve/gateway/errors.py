"""The errors of HTTP requests. Each dialect puts them into a body of its own form."""

from collections.abc import Callable
from typing import Any

import grpc
from fastapi.responses import JSONResponse

from splitserve.rpc.calls import RETRY_AFTER_KEY, TOO_LONG_KEY

Json = dict[str, Any]

_HTTP_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.FAILED_PRECONDITION: 409,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.CANCELLED: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
_CODE_OF_STATUS = {404: "not_found", 429: "rate_limit_exceeded"}


class ApiError(Exception):
    """`param` names the request's field that is at fault, and `code` is for programs to read."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        # A message may quote a request's unpaired surrogate, which no encoder would take.
        self.message = message.encode(errors="backslashreplace").decode()
        self.param = param
        self.code = code
        # This is sent with a 429.
        self.retry_after_seconds = "1"
        # If the prompt fills the context, these are its tokens and the most that fit.
        self.overflow: tuple[int, int] | None = None

    @classmethod
    def from_rpc(cls, error: grpc.aio.AioRpcError) -> "ApiError":
        # The router refuses the gateway's key and not the client's, so this is no 401.
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            return cls(502, "The router refused the gateway: give both the same --secret.")
        status = _HTTP_STATUS.get(error.code(), 500)
        refusal = cls(
            status, error.details() or error.code().name, code=_CODE_OF_STATUS.get(status)
        )
        metadata: Any = error.trailing_metadata() or {}
        if seconds := metadata.get(RETRY_AFTER_KEY):
            refusal.retry_after_seconds = str(seconds)
        if lengths := metadata.get(TOO_LONG_KEY):
            tokens, most = map(int, lengths.split("/"))
            refusal.overflow = (tokens, most)
            refusal.code = "context_length_exceeded"
        return refusal

    def response(self, make_body: Callable[["ApiError"], Json]) -> JSONResponse:
        headers = {"Retry-After": self.retry_after_seconds} if self.status == 429 else None
        return JSONResponse(make_body(self), self.status, headers)
