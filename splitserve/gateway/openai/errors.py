"""Errors in the form that OpenAI's clients read."""

from splitserve.gateway.errors import ApiError, Json


def error_body(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}
    }
