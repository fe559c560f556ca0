"""Errors in the form that OpenAI's clients read."""

from typing import Any

import grpc
from fastapi.responses import JSONResponse

_HTTP_STATUS = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.CANCELLED: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        # A message may quote a request's unpaired surrogate, which no encoder would take.
        message = message.encode(errors="backslashreplace").decode()
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }

    @classmethod
    def from_rpc(cls, error: grpc.aio.AioRpcError) -> "ApiError":
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:  # not the client's fault
            return cls(502, "The router refused the gateway: give both the same --secret.")
        status = _HTTP_STATUS.get(error.code(), 500)
        code = {404: "not_found", 429: "rate_limit_exceeded"}.get(status)
        return cls(status, error.details() or error.code().name, code=code)

    def response(self) -> JSONResponse:
        return JSONResponse(
            self.body, self.status, {"Retry-After": "1"} if self.status == 429 else None
        )
