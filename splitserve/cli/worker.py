"""`splitserve prefill` and `splitserve decode`."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from typer import Option

from splitserve.cli import flags
from splitserve.cli.flags import EngineFlags, MemoryFlags, ServiceFlags, VllmFlags, with_flag_groups
from splitserve.layout import Layout
from splitserve.rpc.lifecycle import Supervisor
from splitserve.rpc.security import Security
from splitserve.worker.gpus import choose_gpus, deal
from splitserve.worker.settings import Launch, Role, WorkerSettings


@dataclass(frozen=True)
class WorkerFlags:
    model: flags.Model = None
    router: flags.Routers = None
    layout: Annotated[
        str | None, Option(help="How ranks divide the model.", show_default="tp=1")
    ] = None
    host: flags.Host = flags.DEFAULT_HOST
    grpc_port: flags.GrpcPort = 0
    advertise_host: Annotated[
        str | None, Option(help="How other hosts reach this one.", show_default="--host")
    ] = None
    ucx_devices: Annotated[
        str | None,
        Option(help="Network devices for UCX, such as mlx5_0:1; one for each rank, or shared."),
    ] = None
    host_ranks: Annotated[
        int | None,
        Option(
            min=1,
            help="Ranks, of all workers, that share this host's cores and memory.",
            show_default="this worker's",
        ),
    ] = None
    ssl_ca_certs: flags.CaCerts = None
    launcher_fd: flags.LauncherFd = None
    seat: Annotated[str | None, Option(hidden=True)] = None


def _command(role: Role, summary: str) -> Callable[..., None]:
    def command(
        worker: WorkerFlags,
        memory: MemoryFlags,
        engine: EngineFlags,
        vllm: VllmFlags,
        service: ServiceFlags,
    ) -> None:
        from splitserve.launch.process import run_service

        layout = Layout.parse(vllm.layout(worker.layout, "--layout"))
        security = service.start(role, None, worker.ssl_ca_certs)
        serve = functools.partial(_serve, role, worker, memory, engine, layout, security)
        run_service(serve, worker.launcher_fd)

    command.__name__, command.__doc__ = role, summary
    return with_flag_groups(command)


prefill = _command("prefill", "Run a prefill worker, which computes prompts for decode workers.")
decode = _command("decode", "Run a decode worker, which generates tokens.")


async def _serve(
    role: Role,
    worker: WorkerFlags,
    memory: MemoryFlags,
    engine: EngineFlags,
    layout: Layout,
    security: Security,
    supervisor: Supervisor,
) -> None:
    from splitserve.checkpoint.find import find_model
    from splitserve.launch.ranks import supervise_ranks
    from splitserve.worker.preflight import Host, preflight

    routers = flags.router_addresses(worker.router)
    given = Launch.from_environment(layout)
    launch = given or Launch(0, layout.ranks, 0, layout.ranks)
    (gpus,) = deal(choose_gpus(engine.devices, engine.kernels), [launch.local_ranks])
    engine_config = memory.engine_config().for_worker(role, bool(gpus))
    host = Host(
        max(worker.host_ranks or 1, launch.local_ranks), engine.threads, engine.kernels, gpus
    )
    plan_for = functools.partial(
        host.plan,
        layout=layout,
        engine_config=engine_config,
        is_whole=launch.local_ranks == launch.ranks,
    )
    name, checkpoint = find_model(worker.model, plan_for)
    checked = preflight(checkpoint, plan_for(checkpoint.config), role, engine.expert_load)
    if layout.ranks > 1 and not given:
        own = sys.argv[sys.argv.index(role) + 1 :]
        arguments = [word for word in own if not word.startswith("--launcher-fd=")]
        supervise_ranks(role, layout.ranks, arguments, supervisor)

    from splitserve.decode.service import add_decode_service
    from splitserve.prefill.service import add_prefill_service
    from splitserve.worker.run import serve_rank

    settings = WorkerSettings(
        role=role,
        model=name,
        routers=routers,
        layout=layout,
        launch=launch,
        engine_config=engine_config,
        host=worker.host,
        grpc_port=worker.grpc_port,
        advertise_host=worker.advertise_host,
        ucx_devices=worker.ucx_devices,
        transport=engine.transport,
        kernels=engine.kernels,
        kernel_cache=engine.kernel_cache,
        gpu=gpus[launch.local_rank] if gpus else None,
        rank_timeout=engine.rank_timeout,
        security=security,
        seat=worker.seat,
    )
    add_decode = functools.partial(
        add_decode_service, local_prefill_tokens=engine.local_prefill_tokens
    )
    await serve_rank(
        settings, checked, add_prefill_service if role == "prefill" else add_decode, supervisor
    )
