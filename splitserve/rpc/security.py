"""Checks the keys that callers show, for every service."""

import hmac
import logging

from splitserve.config import Security
from splitserve.rpc.network import is_loopback

log = logging.getLogger(__name__)


def admits(security: Security, authorization: str | bytes | None, is_public: bool) -> bool:
    """The secret opens everything, and the API key only what is public."""
    required_key = security.api_key if is_public else security.secret
    if not required_key:
        return True
    header = authorization or b""
    if isinstance(header, str):
        header = header.encode()
    scheme, _, given_key = header.partition(b" ")
    accepted_keys = [key for key in (security.secret, required_key) if key]
    is_known = any(hmac.compare_digest(given_key.strip(), key.encode()) for key in accepted_keys)
    return is_known and scheme.lower() == b"bearer"


def warn_if_open(security: Security, host: str, *flags: str) -> None:
    """Warns if a service listens beyond loopback without the keys that these flags give."""
    keys = {"--api-key": security.api_key, "--secret": security.secret}
    missing = [flag for flag in flags if not keys[flag]]
    if missing and not is_loopback(host):
        log.warning(
            "Warning: listening on %s without %s, so anyone who can reach it can use it.",
            host,
            " or ".join(missing),
        )
