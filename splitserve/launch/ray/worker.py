"""Runs one worker on a Ray cluster, from a process that stands in for it.

That process reserves a placement group with a bundle for each rank, and starts an actor in each
that runs the rank. It reports the ranks' progress and output as its own, and ends when any rank or
node does. Ray then frees all that it had, so `up` restarts it as it would any other worker.
"""

import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from splitserve.config import WorkerConfig
from splitserve.distributed.environment import RankEnvironment
from splitserve.errors import UserError
from splitserve.launch.ray.connection import Bundle, choose_bundle, connect
from splitserve.rpc.lifecycle import Supervisor

_PLACEMENT_SECONDS = 15
_ACTOR_START_SECONDS = 60
_STOP_SECONDS = 2.5
_WAIT_SECONDS = 0.2
# The ranks get the variables that begin with these from the process that starts the worker.
_PASSED_VARIABLES = ("HF_", "NCCL_", "UCX_", "FI_", "OTEL_")


def supervise_on_ray(config: WorkerConfig, supervisor: Supervisor) -> NoReturn:
    assert config.runtime.ray
    if config.nodes.nnodes > 1:
        raise UserError("Ray chooses the hosts, so give --ray or --nnodes, not both.")
    ray = connect(config.runtime.ray)
    ranks = config.layout.ranks
    bundle = choose_bundle(ray, config.runtime, ranks, only_free=False)
    # SystemExit unwinds through the clean-up below.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: sys.exit(0))

    group = ray.util.placement_group([bundle.resources] * ranks, strategy="PACK")
    keepers: list[Any] = []
    try:
        if not group.wait(_PLACEMENT_SECONDS):
            raise UserError(
                f"Ray found no room for {ranks} ranks of {bundle.resources} in "
                f"{_PLACEMENT_SECONDS} s. Free some, add nodes, or lower --threads."
            )
        keepers = _start_ranks(ray, group, bundle, config)
        _follow(ray, keepers, supervisor)
    except ray.exceptions.RayError as error:
        reason = str(error).strip().rpartition("\n")[2]
        raise UserError(f"The {config.role} worker lost a rank on Ray: {reason}") from None
    finally:
        with suppress(ray.exceptions.RayError):
            stops = [keeper.stop.remote() for keeper in keepers]
            ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
        ray.util.remove_placement_group(group)
    supervisor.leave()


def _start_ranks(ray: Any, group: Any, bundle: Bundle, config: WorkerConfig) -> list[Any]:
    """Returns the actors in the order of their ranks, which are consecutive on each node."""
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    from splitserve.launch.ray.actor import RankKeeper, RankOrder

    keeper_class = ray.remote(num_cpus=bundle.cpus, num_gpus=bundle.gpus)(RankKeeper)
    keepers = [
        keeper_class.options(
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)
        ).remote()
        for index in range(config.layout.ranks)
    ]
    places = ray.get([each.placement.remote() for each in keepers], timeout=_ACTOR_START_SECONDS)
    by_node: dict[str, list[Any]] = {}
    for keeper, place in zip(keepers, places, strict=True):
        by_node.setdefault(place.node_id, []).append((keeper, place))
    ordered = [keeper for neighbours in by_node.values() for keeper, _ in neighbours]

    meeting = ray.get(ordered[0].open_meeting_place.remote())
    node_cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes()}
    runtime = replace(config.runtime, threads=bundle.cpus, devices=None if bundle.gpus else "cpu")
    variables = {
        name: value for name, value in os.environ.items() if name.startswith(_PASSED_VARIABLES)
    }
    starts: list[Any] = []
    for node_id, neighbours in by_node.items():
        gpu_ids = [gpu for _, place in neighbours for gpu in place.gpu_ids]
        # A CPU rank gets the share of the node's memory that it has of its cores.
        host_ranks = None if bundle.gpus else int(node_cpus[node_id] // bundle.cpus)
        rank_config = replace(config, runtime=runtime, host_ranks=host_ranks)
        for local_rank, (keeper, _) in enumerate(neighbours):
            environment = RankEnvironment(len(starts), len(keepers), local_rank, len(neighbours))
            order = RankOrder(
                rank_config, environment, meeting, gpu_ids, variables, str(Path.cwd())
            )
            starts.append(keeper.start.remote(order))
    ray.get(starts)
    return ordered


def _follow(ray: Any, keepers: list[Any], supervisor: Supervisor) -> None:
    """Returns when a rank has ended in good order, and raises if one has failed."""
    pending = {keeper.news.remote(): rank for rank, keeper in enumerate(keepers)}
    latest: dict[int, Any] = {}
    terminations: list[int] = []
    while True:
        arrived, _ = ray.wait(list(pending), timeout=_WAIT_SECONDS)
        for reference in arrived:
            rank = pending.pop(reference)
            news = ray.get(reference)
            sys.stderr.write(news.output.decode(errors="replace"))
            if news.error:
                raise UserError(news.error)
            if news.has_ended:
                return
            latest[rank] = news
            pending[keepers[rank].news.remote()] = rank

        if terminations:
            # The first rank drains the whole worker.
            keepers[0].send_signal.remote(terminations.pop())
        if supervisor.is_ready:
            continue
        supervisor.progress(sum(news.progress for news in latest.values()) / len(keepers))
        if sum(1 for news in latest.values() if news.address) == len(keepers):
            signal.signal(signal.SIGTERM, lambda number, _: terminations.append(number))
            supervisor.ready(latest[0].address, latest[0].summary)
