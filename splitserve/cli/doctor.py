"""`splitserve doctor`."""

from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text
from typer import Option

from splitserve.cli import flags
from splitserve.config import KernelCache, TransportName

_STYLES = {"ok": "green", "note": "yellow", "fault": "red"}


@flags.with_flag_groups
def doctor(
    devices: Annotated[str | None, Option(help="GPUs, such as 0,1, or cpu.")] = None,
    transport: Annotated[TransportName, Option(help="The one that workers will use.")] = "auto",
    ucx_devices: Annotated[str | None, Option(help="Network devices for UCX.")] = None,
    kernel_cache: KernelCache = None,
    redis: Annotated[str | None, Option(help="A URL to check.")] = None,
) -> None:
    """Check devices, UCX, collectives, the kernel cache and Redis. Fails if any has a fault."""
    from splitserve.launch.doctor import Checks

    checks = Checks(
        devices=devices,
        transport=transport,
        ucx_devices=ucx_devices,
        kernel_cache=kernel_cache,
        redis_url=redis,
    )
    console = Console(soft_wrap=True)
    has_fault = False
    for name, (level, text) in checks.run():
        console.print(Text.assemble((f"{level:6}", _STYLES[level]), f"{name:13}", text))
        if level == "fault":
            has_fault = True
    raise typer.Exit(1 if has_fault else 0)
