"""Checks the keys that callers show, for every service."""

import hashlib
import logging
from typing import NamedTuple

from splitserve.config import Security
from splitserve.errors import UserError
from splitserve.rpc.network import is_loopback
from splitserve.rpc.tenants import Tenant, read_tenants

log = logging.getLogger(__name__)

# A gateway calls with the secret, and names its client's tenant under this key of the metadata.
TENANT_KEY = "splitserve-tenant"
OPERATORS_ONLY = "This needs an operator's key, which is an --api-key. A tenant's key cannot do it."

Authorization = str | bytes | None


class Caller(NamedTuple):
    # Whoever is no tenant is an operator.
    tenant: Tenant | None = None


class Keyring:
    """The secret opens everything. An API key opens what is public, and a tenant's most of that."""

    def __init__(self, security: Security) -> None:
        secrets = [security.secret] if security.secret else []
        operator_keys = [*secrets, *(security.api_key or [])]
        tenants = []
        if security.tenants:
            tenants = read_tenants(security.tenants, operator_keys)
            if not security.secret:
                raise UserError("--tenants needs --secret too. Give every service the same one.")
        self.tenants = {tenant.name: tenant for tenant in tenants}
        self.guards_clients = security.has_client_keys
        self.guards_services = bool(secrets)
        # Keys are looked up by their digests, so the time that it takes says nothing about them.
        self._secrets = {_digest(secret.encode()) for secret in secrets}
        self._callers = {_digest(key.encode()): Caller() for key in operator_keys}
        for tenant in tenants:
            self._callers |= {_digest(key.encode()): Caller(tenant) for key in tenant.keys}

    def identify(self, authorization: Authorization) -> Caller | None:
        """The caller of something public, or None if it lacks a key that it needs."""
        if not self.guards_clients:
            return Caller()
        return self._callers.get(_bearer_digest(authorization))

    def admits_service(self, authorization: Authorization) -> bool:
        return not self.guards_services or _bearer_digest(authorization) in self._secrets


def _bearer_digest(authorization: Authorization) -> bytes:
    header = authorization or b""
    if isinstance(header, str):
        header = header.encode()
    scheme, _, key = header.partition(b" ")
    return _digest(key.strip()) if scheme.lower() == b"bearer" else b""


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def warn_if_open(security: Security, host: str, *flags: str) -> None:
    """Warns if a service listens beyond loopback without the keys that these flags give."""
    keys = {"--api-key": security.has_client_keys, "--secret": security.secret}
    missing = [flag for flag in flags if not keys[flag]]
    if missing and not is_loopback(host):
        log.warning(
            "Warning: listening on %s without %s, so anyone who can reach it can use it.",
            host,
            " or ".join(missing),
        )
