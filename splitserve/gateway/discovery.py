"""Finds the routers. Each --router may be a name for several, as a headless Service's is."""

import asyncio
import logging
import socket
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any

from splitserve.config import Security, Timeouts
from splitserve.gateway.router_link import RouterLink
from splitserve.rpc.lifecycle import cancel_and_wait, run_together
from splitserve.rpc.network import join_address

log = logging.getLogger(__name__)


async def look_up(target: str) -> list[str]:
    """Gives every HOST:PORT behind one, or raises OSError."""
    host, _, port = target.rpartition(":")
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(host.strip("[]"), int(port), type=socket.SOCK_STREAM)
    return sorted({join_address(str(address[0]), int(port)) for *_, address in found})


class Discovery:
    def __init__(self, targets: Sequence[str], security: Security, timeouts: Timeouts) -> None:
        self._security = security
        self._timeouts = timeouts
        # Until a name has been looked up here, gRPC is left to find one router behind it.
        self._links = {
            target: {target: RouterLink(target, target, security, timeouts)} for target in targets
        }
        self._following: dict[RouterLink, asyncio.Task[None]] = {}
        self._retiring: set[asyncio.Task[None]] = set()

    @property
    def links(self) -> list[RouterLink]:
        """They are in the order of the --router flags."""
        return [link for links in self._links.values() for link in links.values()]

    async def run(self) -> None:
        for link in self.links:
            self._following[link] = asyncio.create_task(link.follow())
        await run_together(*map(self._follow_name, self._links))

    async def close(self) -> None:
        await cancel_and_wait([*self._following.values(), *self._retiring])
        for link in self.links:
            await link.close()

    async def _follow_name(self, target: str) -> None:
        while True:
            # While DNS is away, the routers that it last gave still serve.
            with suppress(OSError, UnicodeError):
                self._update(target, await look_up(target))
            await asyncio.sleep(self._timeouts.router_discovery)

    def _update(self, target: str, addresses: list[str]) -> None:
        links = self._links[target]
        for address in addresses:
            if address not in links:
                log.debug("%s leads to a router at %s.", target, address)
                links[address] = RouterLink(address, target, self._security, self._timeouts)
                self._following[links[address]] = asyncio.create_task(links[address].follow())
        for address in links.keys() - addresses:
            link = links.pop(address)
            self._spawn(self._retire(link, self._following.pop(link)))

    async def _retire(self, link: RouterLink, following: asyncio.Task[None]) -> None:
        """A router whose name has gone gets no new requests, and finishes those that it has."""
        try:
            await cancel_and_wait([following])
            await asyncio.sleep(self._timeouts.router_call)
            while link.calls:
                await asyncio.sleep(self._timeouts.router_call)
        finally:
            await link.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)
