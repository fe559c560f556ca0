"""Errors in the form that Anthropic's clients read."""

from splitserve.gateway.errors import ApiError, Json

_TYPE_OF_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(error: ApiError) -> Json:
    other = "invalid_request_error" if error.status < 500 else "api_error"
    message = error.message
    if error.overflow:
        # Clients shorten their conversation when they read just these words.
        tokens, most = error.overflow
        message = f"prompt is too long: {tokens} tokens > {most} maximum"
    kind = _TYPE_OF_STATUS.get(error.status, other)
    return {"type": "error", "error": {"type": kind, "message": message}}
