"""A replica's tiers together, the fastest first, each with its saver and its loader."""

import asyncio
from collections.abc import Callable
from functools import partial

from splitserve.kvcache.manager import CacheManager, Prefix
from splitserve.kvcache.spec import CacheSpec
from splitserve.kvcache.tiers.tier import Tier
from splitserve.kvtransfer.endpoint import BlockMemory, TransferStats
from splitserve.kvtransfer.loader import Loader
from splitserve.kvtransfer.quarantine import WriteGuard
from splitserve.kvtransfer.saver import Saver
from splitserve.rpc.lifecycle import run_together


class Tiers:
    def __init__(
        self,
        tiers: list[Tier],
        spec: CacheSpec,
        cache: CacheManager,
        memory: BlockMemory,
        guard: WriteGuard,
        stats: TransferStats,
    ) -> None:
        self.loaders = [Loader(tier, spec, memory, guard, stats) for tier in tiers]
        self._tiers = tiers
        self._cache = cache
        self._savers = [Saver(tier, spec, cache, memory, stats) for tier in tiers]
        if tiers:
            cache.on_worth_saving = self._save

    def observe(self, observer: Callable[[str, dict[bytes, bool]], None]) -> None:
        """`observer` gets a tier's name, and the hashes that it stored (true) and evicted."""
        for tier in self._tiers:
            tier.on_changes = partial(observer, tier.name)

    def reported_hashes(self) -> dict[str, list[bytes]]:
        return {tier.name: tier.reported_hashes() for tier in self._tiers}

    async def run(self) -> None:
        """Saves blocks and keeps the tiers up, until it is cancelled."""
        savers = [saver.run() for saver in self._savers]
        await run_together(asyncio.Event().wait(), *savers, *(tier.run() for tier in self._tiers))

    async def flush(self) -> None:
        """Returns once all that the cache has now is saved, or has been given up."""
        self._cache.save_all()
        for saver in self._savers:
            await saver.is_idle.wait()

    async def clear(self) -> None:
        for tier in self._tiers:
            await tier.clear()

    def _save(self, prefix: Prefix) -> None:
        for saver in self._savers:
            saver.add(prefix)
