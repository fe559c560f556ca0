"""The status page, put together from the files in `static` so that it loads nothing else."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from fastapi.responses import HTMLResponse


def page(status: int = 200) -> HTMLResponse:
    """It holds no data. With 401 it is the same page, which then asks for the key."""
    html, policy = _assembled()
    return HTMLResponse(html, status, {"Content-Security-Policy": policy})


@cache
def _assembled() -> tuple[str, str]:
    folder = files("splitserve.gateway") / "static"
    html, policy = (folder / "page.html").read_text("utf-8"), ["default-src 'none'"]
    for tag, name in [("style", "page.css"), ("script", "page.js")]:
        source = (folder / name).read_text("utf-8")
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{source}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy.append(f"{tag}-src 'sha256-{digest}'")
    return html, "; ".join(
        [*policy, "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    )
