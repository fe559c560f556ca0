"""`splitserve doctor`."""

from typing import Annotated
from urllib.parse import urlsplit

import typer
from rich.console import Console
from rich.text import Text
from typer import Option

from splitserve.cli import flags
from splitserve.config import MAX_PORT, KernelCache, TransportName
from splitserve.errors import UserError

_STYLES = {"ok": "green", "note": "yellow", "fault": "red"}


@flags.with_flag_groups
def doctor(
    devices: Annotated[str | None, Option(help="GPUs, such as 0,1, or cpu.")] = None,
    transport: Annotated[TransportName, Option(help="The one that workers will use.")] = "auto",
    ucx_devices: Annotated[str | None, Option(help="Network devices for UCX.")] = None,
    kernel_cache: KernelCache = None,
    redis: Annotated[str | None, Option(help="A URL to check.")] = None,
    peer: Annotated[
        str | None,
        Option(help="HOST or HOST:PORT, where this command runs too and names this host."),
    ] = None,
    peer_port: Annotated[
        int, Option(help="The port that --peer listens on.", min=1, max=MAX_PORT)
    ] = 50070,
) -> None:
    """Check devices, UCX, collectives, the kernel cache and Redis. Fails if any has a fault."""
    from splitserve.launch.doctor import Checks

    checks = Checks(
        devices=devices,
        transport=transport,
        ucx_devices=ucx_devices,
        kernel_cache=kernel_cache,
        redis_url=redis,
        peer=_host_and_port(peer, peer_port) if peer else None,
        peer_port=peer_port,
    )
    console = Console(soft_wrap=True)
    has_fault = False
    for name, (level, text) in checks.run():
        console.print(Text.assemble((f"{level:6}", _STYLES[level]), f"{name:13}", text))
        if level == "fault":
            has_fault = True
    raise typer.Exit(1 if has_fault else 0)


def _host_and_port(text: str, default_port: int) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{text.strip()}")
        if parts.hostname and not parts.path:
            return parts.hostname, parts.port or default_port
    except ValueError:
        pass
    raise UserError(f"--peer {text} is not a host, or a HOST:PORT such as b:50070 or [::1]:50070.")
