"""The check of clients' keys, which covers every path but the two probes."""

from collections.abc import Sequence

from fastapi.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from splitserve.gateway.callers import note_caller
from splitserve.gateway.dialect import Dialect, dialect_of
from splitserve.gateway.errors import ApiError
from splitserve.gateway.operator_routes import HEALTH_PATH, LIVE_PATH
from splitserve.gateway.status_page.routes import PAGE_PATH, page_response
from splitserve.rpc.security import Keyring


class RequireApiKey:
    """ASGI middleware that answers 401 to a request without a key, and notes whose a key is."""

    def __init__(self, app: ASGIApp, keyring: Keyring, dialects: Sequence[Dialect]) -> None:
        self._app = app
        self._keyring = keyring
        self._dialects = dialects

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        dialect = dialect_of(path, self._dialects)
        caller = self._keyring.identify(dialect.read_authorization(dict(scope["headers"])))
        if caller is not None:
            note_caller(scope, caller)
        if caller is not None or path in (HEALTH_PATH, LIVE_PATH):
            await self._app(scope, receive, send)
        else:
            await _refusal(path, dialect)(scope, receive, send)


def _refusal(path: str, dialect: Dialect) -> Response:
    response: Response
    if path == PAGE_PATH:
        response = page_response(401)
    else:
        message = "This server needs its API key, as 'Authorization: Bearer KEY'."
        response = ApiError(401, message, code="invalid_api_key").response(dialect.error_body)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
