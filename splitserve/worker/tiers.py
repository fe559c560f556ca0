"""Makes the tiers that a worker's flags ask for."""

import asyncio
from contextlib import suppress

from splitserve.config import WorkerConfig
from splitserve.errors import UserError
from splitserve.kernels.sizes import readable
from splitserve.kvcache.tiers.disk import DiskTier, model_folder
from splitserve.kvcache.tiers.disk_folder import default_limit
from splitserve.kvcache.tiers.host import HostTier
from splitserve.kvcache.tiers.tier import Tier
from splitserve.worker.replica import LoadedReplica


def check_tier_flags(config: WorkerConfig, local_ranks: int, host_memory: int) -> None:
    """Refuses what cannot work, before the weights are loaded."""
    tiers = config.runtime.tiers
    layout = config.layout
    # A replica's first rank has its host tier, and first ranks are all in the first stage.
    local_replicas = min(layout.dp, max(1, local_ranks // layout.tp))
    host_bytes = (tiers.host_cache or 0) // layout.dp * local_replicas
    if host_bytes > host_memory:
        raise UserError(
            f"--host-cache needs {readable(host_bytes)} here, and this host has "
            f"{readable(host_memory)} available. Lower it."
        )
    folder = tiers.disk_cache
    # The disk tier itself says so if it may not look at the folder.
    with suppress(OSError):
        if folder and folder.is_file():
            raise UserError(f"--disk-cache {folder} is a file. Give a folder.")


async def open_tiers(config: WorkerConfig, replica: LoadedReplica) -> list[Tier]:
    """The fastest comes first."""
    settings = config.runtime.tiers
    tiers: list[Tier] = []
    if settings.host_cache:
        size = settings.host_cache // config.layout.dp
        allocate = replica.executor.allocate_host
        tiers.append(await asyncio.to_thread(HostTier, replica.cache, size, allocate))
    if settings.disk_cache:
        directory = settings.disk_cache.expanduser().absolute()
        disk = DiskTier(
            replica.cache,
            directory,
            model_folder(replica.fingerprint, replica.signature),
            limit=settings.disk_cache_size or default_limit(directory),
            read_seconds=config.timeouts.disk_read,
        )
        await disk.open()
        tiers.append(disk)
    return tiers
