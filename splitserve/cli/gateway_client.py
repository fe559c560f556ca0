"""How commands ask a running gateway."""

import http.client
import json
import urllib.error
import urllib.request
from typing import Any

from splitserve.errors import UserError


def ask_gateway(url: str, path: str, expected_field: str, method: str = "GET") -> dict[str, Any]:
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(
            urllib.request.Request(base + path, method=method), timeout=30
        ) as response:
            answer = json.load(response)
    except urllib.error.HTTPError as error:
        raise UserError(f"{base}{path} answered {error.code}: {_reason(error)}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"No gateway answers at {base} ({getattr(error, 'reason', error)}). "
            "Start one with `splitserve up`, or give its address with --url."
        ) from None
    if not isinstance(answer, dict) or expected_field not in answer:
        raise UserError(f"{base} is not a splitserve gateway.")
    return answer


def _reason(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (OSError, ValueError, LookupError, TypeError):
        return str(error.reason)
