"""How commands ask a running gateway."""

import http.client
import json
import ssl
import urllib.error
import urllib.request
from http import HTTPStatus
from typing import Any

from splitserve.cli.flags import GatewayFlags
from splitserve.config import Security
from splitserve.errors import UserError

_TIMEOUT_SECONDS = 30


def ask_gateway(
    gateway: GatewayFlags, path: str, expected_field: str, method: str = "GET"
) -> dict[str, Any]:
    """Returns the JSON answer. One that lacks `expected_field` came from some other server."""
    security = Security.of_client(gateway.api_key, gateway.ssl_ca_certs)
    base = _base_url(gateway.url)
    opener = _make_opener(security)
    try:
        headers = dict(security.metadata)
        request = urllib.request.Request(base + path, headers=headers, method=method)
        with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
            answer = json.load(response)
    except urllib.error.HTTPError as error:
        reason = "Give its --api-key." if error.code == HTTPStatus.UNAUTHORIZED else _reason(error)
        raise UserError(f"{base}{path} answered {error.code}: {reason}") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UserError(
            f"No gateway answers at {base} ({getattr(error, 'reason', error)}). "
            "Start one with `splitserve up`, or give its address with --url."
        ) from None
    if not isinstance(answer, dict) or expected_field not in answer:
        raise UserError(f"{base} is not a splitserve gateway.")
    return answer


def _base_url(url: str) -> str:
    """Takes a bare HOST:PORT too, and the /v1 address that OpenAI's clients are given."""
    if "://" not in url:
        url = f"http://{url}"
    return url.rstrip("/").removesuffix("/v1")


def _make_opener(security: Security) -> urllib.request.OpenerDirector:
    # An empty table of proxies keeps urllib from using the environment's.
    handlers: list[urllib.request.BaseHandler] = [urllib.request.ProxyHandler({})]
    if security.ssl_ca_certs:
        trust = ssl.create_default_context(cafile=security.ssl_ca_certs)
        handlers.append(urllib.request.HTTPSHandler(context=trust))
    return urllib.request.build_opener(*handlers)


def _reason(error: urllib.error.HTTPError) -> str:
    try:
        return str(json.load(error)["error"]["message"])
    except (OSError, ValueError, LookupError, TypeError):
        return str(error.reason)
