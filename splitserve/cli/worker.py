"""`splitserve prefill` and `splitserve decode`."""

import functools
from dataclasses import dataclass
from typing import Annotated

from typer import Option

from splitserve.cli import flags
from splitserve.cli.flags import EngineFlags, with_flag_groups
from splitserve.layout import Layout
from splitserve.lifecycle import Listener
from splitserve.worker.settings import Role, WorkerSettings


@dataclass(frozen=True)
class WorkerFlags:
    model: flags.Model = None
    router: flags.Routers = None
    layout: Annotated[str, Option(help="How ranks divide the model.")] = "tp=1"
    host: flags.Host = flags.DEFAULT_HOST
    grpc_port: flags.GrpcPort = 0
    advertise_host: Annotated[
        str | None, Option(help="How other hosts reach this one.", show_default="--host")
    ] = None
    ucx_devices: Annotated[
        str | None, Option(help="Network devices for UCX, such as mlx5_0:1 or eth0.")
    ] = None
    host_ranks: Annotated[
        int, Option(min=1, help="Ranks, of all workers, that share this host's cores and memory.")
    ] = 1
    launcher_fd: flags.LauncherFd = None


@with_flag_groups
def prefill(worker: WorkerFlags, engine: EngineFlags) -> None:
    """Run a prefill worker, which computes prompts for decode workers."""
    _run("prefill", worker, engine)


@with_flag_groups
def decode(worker: WorkerFlags, engine: EngineFlags) -> None:
    """Run a decode worker, which generates tokens."""
    _run("decode", worker, engine)


def _run(role: Role, worker: WorkerFlags, engine: EngineFlags) -> None:
    from splitserve.cli.service import run_service

    run_service(functools.partial(_serve, role, worker, engine), worker.launcher_fd)


async def _serve(role: Role, worker: WorkerFlags, engine: EngineFlags, listener: Listener) -> None:
    from splitserve.model.find import find_model
    from splitserve.text.files import TextFiles
    from splitserve.text.tokenizer import Tokenizer
    from splitserve.worker.sizing import size_worker

    routers, layout = flags.router_addresses(worker.router), Layout.parse(worker.layout)
    name, checkpoint = find_model(worker.model)
    settings = WorkerSettings(
        role, name, routers, layout, worker.host, worker.grpc_port, worker.advertise_host,
        worker.ucx_devices, worker.host_ranks, **vars(engine),
    )  # fmt: skip
    text = TextFiles.read(checkpoint.folder)
    Tokenizer(text)  # a damaged one should fail now, not in the router after the load
    sizing = size_worker(settings, checkpoint)

    from splitserve.decode.service import add_decode_service
    from splitserve.prefill.service import add_prefill_service
    from splitserve.worker.serve import serve_worker

    add_decode = functools.partial(
        add_decode_service, local_prefill_tokens=engine.local_prefill_tokens
    )
    add_service = add_prefill_service if role == "prefill" else add_decode
    await serve_worker(settings, checkpoint, text, sizing, add_service, listener)
