"""Keys and TLS, for every service and client."""

import hmac
import logging
import ssl
from dataclasses import dataclass
from pathlib import Path

from splitserve.errors import UserError
from splitserve.rpc.network import is_loopback

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Security:
    api_key: str | None = None  # for clients
    secret: str | None = None  # for the services among themselves
    ssl_certfile: Path | None = None  # this service listens with TLS
    ssl_keyfile: Path | None = None
    ssl_ca_certs: Path | None = None  # it calls others with TLS

    def __post_init__(self) -> None:
        for flag, key in [("--api-key", self.api_key), ("--secret", self.secret)]:
            if key is not None and not (key and all("!" <= character <= "~" for character in key)):
                raise UserError(f"{flag} must be printable ASCII with no spaces, and not empty.")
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

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """What a service sends with its calls."""
        key = self.secret or self.api_key
        return (("authorization", f"Bearer {key}"),) if key else ()

    def admits(self, authorization: str | bytes | None, is_public: bool) -> bool:
        """The secret opens everything, and the API key only what is public."""
        if not (self.api_key if is_public else self.secret):
            return True
        header = authorization.encode() if isinstance(authorization, str) else authorization or b""
        scheme, _, given = header.partition(b" ")
        keys = filter(None, [self.secret, self.api_key if is_public else None])
        is_known = any(hmac.compare_digest(given.strip(), key.encode()) for key in keys)
        return is_known and scheme.lower() == b"bearer"

    def warn_if_open(self, host: str, *flags: str) -> None:
        keys = {"--api-key": self.api_key, "--secret": self.secret}
        if not is_loopback(host) and (missing := [flag for flag in flags if not keys[flag]]):
            log.warning(
                "Warning: listening on %s without %s, so anyone who can reach it can use it.",
                host,
                " or ".join(missing),
            )
