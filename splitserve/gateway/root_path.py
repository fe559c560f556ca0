"""Serves every route under --root-path too, for proxies that pass their prefix on."""

from starlette.types import ASGIApp, Receive, Scope, Send


class StripRootPath:
    """ASGI middleware, behind which paths are the same with a prefix as without."""

    def __init__(self, app: ASGIApp, root_path: str) -> None:
        self._app = app
        self._root_path = root_path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(f"{self._root_path}/"):
            scope["path"] = scope["path"].removeprefix(self._root_path)
        await self._app(scope, receive, send)
