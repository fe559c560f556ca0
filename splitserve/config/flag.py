"""How a setting appears on the command line, and the flags that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

DEFAULT_HOST = "127.0.0.1"
MAX_PORT = 65535
DEFAULT_PORT = 8000
DEFAULT_GRPC_PORT = 50051
DEFAULT_ROUTER = f"{DEFAULT_HOST}:{DEFAULT_GRPC_PORT}"
DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"


@dataclass(frozen=True)
class Flag:
    """How a setting appears on the command line."""

    help: str | None = None
    panel: str | None = None
    min: float | None = None
    max: float | None = None
    # The default in words, where its value would say little.
    default_text: str | None = None
    # The value is a positive count that may have a suffix, as in 32k.
    is_count: bool = False
    # The value is a number of bytes with its unit, as in 64MiB.
    is_size: bool = False
    # The value is a whole number, or the word auto, which is read as None.
    may_be_auto: bool = False
    # Only splitserve's own launcher passes this flag.
    is_hidden: bool = False


Host = Annotated[str, Flag("The address to listen on.")]
Port = Annotated[int, Flag("The HTTP port; 0 picks a free one.", min=0, max=MAX_PORT)]
GrpcPort = Annotated[int, Flag("The gRPC port; 0 picks a free one.", min=0, max=MAX_PORT)]
MetricsPort = Annotated[
    int | None,
    Flag(
        "Serve this process's /metrics, /live and /health there, with no key.",
        "Logs",
        min=1,
        max=MAX_PORT,
    ),
]
ApiKey = Annotated[str | None, Flag("The key that clients show, as a bearer token.", "Security")]
CaCerts = Annotated[
    Path | None, Flag("Call with TLS, trusting the certificates in this file.", "Security")
]
KernelCache = Annotated[
    Path | None, Flag("A folder for compiled GPU kernels.", default_text="under /var/tmp")
]
