"""Keys, the cluster's secret and TLS."""

import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from splitserve.config.flag import (
    CaCerts,
    Flag,
)
from splitserve.errors import UserError


@dataclass(frozen=True)
class Security:
    """Keys and TLS files. Values that cannot work are refused when this is made."""

    api_key: Annotated[
        list[str] | None,
        Flag("A key that clients show, as a bearer token. It may be repeated.", "Security"),
    ] = None
    tenants: Annotated[
        Path | None, Flag("A YAML file of tenants, with their keys, shares and limits.", "Security")
    ] = None
    secret: Annotated[
        str | None, Flag("The key that the services show each other.", "Security")
    ] = None
    ssl_certfile: Annotated[
        Path | None, Flag("Listen with TLS, with this certificate.", "Security")
    ] = None
    ssl_keyfile: Annotated[Path | None, Flag("The certificate's private key.", "Security")] = None
    ssl_ca_certs: CaCerts = None

    def __post_init__(self) -> None:
        for key in self.api_key or []:
            _check_key("--api-key", key)
        _check_key("--secret", self.secret)
        if self.ssl_keyfile and not self.ssl_certfile:
            raise UserError("--ssl-keyfile needs --ssl-certfile.")
        try:
            if self.ssl_certfile:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, password="")
            if self.ssl_ca_certs:
                ssl.create_default_context(cafile=self.ssl_ca_certs)
        except OSError as error:
            raise UserError(
                f"The TLS files cannot be used ({error.strerror}). --ssl-certfile, --ssl-keyfile "
                "and --ssl-ca-certs take PEM files, and the key must be the certificate's own."
            ) from None

    @classmethod
    def of_client(cls, api_key: str | None, ssl_ca_certs: Path | None) -> Self:
        return cls(None if api_key is None else [api_key], ssl_ca_certs=ssl_ca_certs)

    @property
    def has_client_keys(self) -> bool:
        return bool(self.api_key or self.tenants)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The gRPC metadata, or HTTP header, that a service sends with its calls."""
        key = self.secret or next(iter(self.api_key or []), None)
        return (("authorization", f"Bearer {key}"),) if key else ()


def _check_key(flag: str, key: str | None) -> None:
    if key is None:
        return
    if not key or not all("!" <= character <= "~" for character in key):
        raise UserError(f"{flag} must be printable ASCII with no spaces, and not empty.")
