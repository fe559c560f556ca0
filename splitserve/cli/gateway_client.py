"""How commands ask a running gateway."""

import http.client
import json
import ssl
import urllib.error
import urllib.request
from typing import Any

from splitserve.cli.flags import GatewayFlags
from splitserve.config import Security
from splitserve.errors import UserError


def ask_gateway(
    gateway: GatewayFlags, path: str, expected_field: str, method: str = "GET"
) -> dict[str, Any]:
    security, url = Security(gateway.api_key, ssl_ca_certs=gateway.ssl_ca_certs), gateway.url
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    handlers: list[urllib.request.BaseHandler] = [urllib.request.ProxyHandler({})]
    if gateway.ssl_ca_certs:
        trust = ssl.create_default_context(cafile=gateway.ssl_ca_certs)
        handlers.append(urllib.request.HTTPSHandler(context=trust))
    try:
        request = urllib.request.Request(base + path, None, dict(security.metadata), method=method)
        with urllib.request.build_opener(*handlers).open(request, timeout=30) as response:
            answer = json.load(response)
    except urllib.error.HTTPError as error:
        reason = "Give its --api-key." if error.code == 401 else _reason(error)
        raise UserError(f"{base}{path} answered {error.code}: {reason}") from None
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
