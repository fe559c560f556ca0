"""Serves the status page as one document, so that it loads nothing else."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from fastapi import FastAPI
from fastapi.responses import HTMLResponse, Response

PAGE_PATH = "/"

# The scripts are joined into one, so each may use what those before it define.
_FILES_OF_TAG = {
    "style": ["page.css"],
    "script": ["common.js", "gateway.js", "events.js", "status.js", "plots.js", "prompt.js"],
}


def add_status_page(app: FastAPI) -> None:
    @app.get(PAGE_PATH)
    async def status_page() -> Response:
        return page_response()


def page_response(status: int = 200) -> HTMLResponse:
    """The page holds no data, so it is sent with a 401 too, and then asks for the key."""
    html, policy = _assemble()
    return HTMLResponse(html, status, {"Content-Security-Policy": policy})


@cache
def _assemble() -> tuple[str, str]:
    """Returns the page with its style and script inline, and a policy that allows only those."""
    folder = files("splitserve.gateway") / "static"
    html = (folder / "page.html").read_text("utf-8")
    policy = ["default-src 'none'"]
    for tag, names in _FILES_OF_TAG.items():
        source = "\n".join((folder / name).read_text("utf-8") for name in names)
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{source}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    policy += ["connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    return html, "; ".join(policy)
