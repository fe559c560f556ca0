"""`splitserve up`."""

import json
import os
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Annotated

from typer import Option

from splitserve.cli import flags
from splitserve.cli.flags import as_arguments, with_flag_groups
from splitserve.config import (
    DEFAULT_GRPC_PORT,
    DEFAULT_HOST,
    DEFAULT_PORT,
    DEFAULT_ROUTER,
    EngineConfig,
    GrpcPort,
    Port,
    Role,
    RoutingConfig,
    RuntimeConfig,
    Security,
    Timeouts,
)
from splitserve.config import Host as HostFlag
from splitserve.kernels.cpu.core_lending import make_busy_flags
from splitserve.kernels.gpu.devices import Gpu, assign_gpus, choose_gpus
from splitserve.launch.launcher import Child, Launcher
from splitserve.launch.progress import LoadingBars
from splitserve.launch.restarts import keep_running
from splitserve.layout import Layout
from splitserve.rpc.network import listen
from splitserve.telemetry.logs import set_up_logging

_EXAMPLE = {
    "messages": [
        {
            "role": "user",
            "content": "I am planning my first trip to Europe, and I would like to start in "
            "France. What is the capital of France, and what should I see there?",
        }
    ],
    "max_tokens": 80,
    "temperature": 0,
}


@partial(with_flag_groups, without=["ssl_ca_certs"])
def up(
    routing: RoutingConfig,
    memory: EngineConfig,
    engine: RuntimeConfig,
    vllm: flags.VllmFlags,
    security: Security,
    log_format: flags.LogFormatFlag = "text",
    model: flags.Model = None,
    host: HostFlag = DEFAULT_HOST,
    port: Port = DEFAULT_PORT,
    grpc_port: GrpcPort = DEFAULT_GRPC_PORT,
    prefill: Annotated[
        list[str] | None,
        Option(help="A prefill cluster's layout, once for each; or none.", show_default="tp=1"),
    ] = None,
    decode: Annotated[
        list[str] | None,
        Option(help="A decode cluster's layout, once for each.", show_default="tp=1"),
    ] = None,
) -> None:
    """Start a gateway, a router, prefill and decode on this machine. Ctrl-C stops them all."""
    from splitserve.checkpoint.find import find_model
    from splitserve.models.config import ModelConfig
    from splitserve.worker.host import Host

    given: dict[Role, list[str] | None] = {"prefill": prefill, "decode": decode}
    workers = [
        (role, Layout.parse(vllm.layout(text, f"--{role}")))
        for role, texts in given.items()
        for text in texts or [""]
        if (role, text) != ("prefill", "none")
    ]
    set_up_logging("up", log_format)
    public = _pass_on(security, log_format, routing.redis)
    with listen(host, port, "--port"), listen(host, grpc_port, "--grpc-port"):
        pass  # a busy port should not wait for a download
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    ranks = [layout.ranks for _, layout in workers]
    dealt = assign_gpus(choose_gpus(engine.devices, engine.kernels), ranks)
    shares = [_share(gpus, dealt, memory, engine) for gpus in dealt]

    def check_layouts(config: ModelConfig) -> None:
        for (role, layout), gpus, (own, _) in zip(workers, dealt, shares, strict=True):
            machine = Host(sum(ranks), engine, gpus)
            machine.plan(config, layout, own.for_role(role))

    check_layouts(find_model(model, check_layouts)[1].config)  # downloads once, for all workers

    bars = LoadingBars()
    with suppress(KeyboardInterrupt), closing(bars), Launcher(bars.show) as launcher:
        router = launcher.start(
            "router",
            [
                f"--host={host}",
                f"--grpc-port={grpc_port}",
                f"--wait-for-workers={len(workers)}",
                *as_arguments(replace(routing, redis=None)),
                *public,
                *["--inner-port=0"] * bool(security.ssl_certfile),
            ],
        )
        launcher.wait_until_ready()
        joining = f"--router={router.summary if security.ssl_certfile else router.address}"
        gateway = launcher.start("gateway", [joining, f"--host={host}", f"--port={port}", *public])
        shared = [joining, f"--host-ranks={sum(ranks)}", *([] if model is None else ["--", model])]
        # The ranks of a larger worker wait for each other, so none could go faster by itself.
        lends = max(ranks) == 1 and engine.threads is None and sys.platform == "linux"
        seats = (
            [[f"--busy-flag={seat}"] for seat in make_busy_flags(len(ranks))]
            if lends
            else repeat([])
        )
        started = [
            launcher.start(
                role,
                [f"--layout={layout}", *as_arguments(own), *as_arguments(devices), *seat, *shared],
            )
            for (role, layout), (own, devices), seat in zip(workers, shares, seats, strict=False)
        ]
        launcher.wait_until_ready()
        bars.close()
        _print_welcome(gateway, router, started)
        _serve(launcher, gateway, router)


def _pass_on(security: Security, log_format: str, redis: str | None) -> list[str]:
    """Sets the children's variables, and returns the flags of those that face clients.

    Keys and passwords travel as variables, which other users cannot list. The rest are dropped, or
    every child would take SPLITSERVE_GRPC_PORT, for one, as its own.
    """
    for name in [name for name in os.environ if name.startswith("SPLITSERVE_")]:
        del os.environ[name]
    secret = security.secret or (security.api_key and secrets.token_hex(16))
    given = {
        "API_KEY": security.api_key,
        "SECRET": secret,
        "LOG_FORMAT": log_format,
        "REDIS": redis,
    }
    os.environ.update({f"SPLITSERVE_{name}": value for name, value in given.items() if value})
    files = {"--ssl-certfile": security.ssl_certfile, "--ssl-keyfile": security.ssl_keyfile}
    return [f"{flag}={path}" for flag, path in files.items() if path]


def _share(
    gpus: list[Gpu], dealt: list[list[Gpu]], memory: EngineConfig, engine: RuntimeConfig
) -> tuple[EngineConfig, RuntimeConfig]:
    """One worker's flags. Workers that share a GPU divide its memory."""
    sharers = max((sum(gpu in others for others in dealt) for gpu in gpus), default=1)
    return (
        replace(memory, gpu_memory_utilization=memory.gpu_memory_utilization / sharers),
        replace(engine, devices=",".join(str(gpu.index) for gpu in gpus) or "cpu"),
    )


def _serve(launcher: Launcher, gateway: Child, router: Child) -> None:
    # A restart must come back on the port that was picked, and need not wait for all workers.
    gateway.arguments.append(f"--port={_port(gateway)}")
    router.arguments += [f"--grpc-port={_port(router)}", "--wait-for-workers=0"]
    if "--inner-port=0" in router.arguments:
        router.arguments.append(f"--inner-port={router.summary.rpartition(':')[2]}")

    def wind_down(*_: object) -> None:
        for child in launcher.children:
            if child.command == "gateway":  # it finishes its streams first
                child.process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(Timeouts().drain + 1)
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, wind_down)
    keep_running(launcher)


def _port(child: Child) -> str:
    return (child.address or "").rpartition(":")[2]


def _print_welcome(gateway: Child, router: Child, workers: list[Child]) -> None:
    chosen = "" if router.address == DEFAULT_ROUTER else f" --router {router.address}"
    key = '-H "Authorization: Bearer $KEY" ' if "SPLITSERVE_API_KEY" in os.environ else ""
    chosen += ' --api-key "$KEY"' if key else ""
    lines = [
        *(worker.summary for worker in workers),
        "",
        "splitserve is ready. Ctrl-C stops it.",
        f"  HTTP  {gateway.address}",
        f"  gRPC  {router.address}",
        f"Open {gateway.address}/ in a browser to watch it.",
        "",
        "Paste this into another terminal:",
        f"  curl {gateway.address}/v1/chat/completions -H 'Content-Type: application/json' "
        f"{key}-d '{json.dumps(_EXAMPLE)}'",
        "",
        f"Or chat there with: {_program()} chat{chosen}",
    ]
    print("\n".join(lines), flush=True)


def _program() -> str:
    """After `make run`, the command is in a virtual environment that is not on the PATH."""
    if shutil.which("splitserve"):
        return "splitserve"
    return shlex.quote(str(Path(sys.executable).with_name("splitserve")))
