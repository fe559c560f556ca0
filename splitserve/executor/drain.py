"""The state of a worker's drain on one rank. The watchdog's heartbeats carry it to the others."""

import asyncio


class SharedDrain:
    """Any rank may ask for a drain, and all leave together once every replica is idle."""

    def __init__(self, has_requests: bool) -> None:
        self.is_requested = False
        self.is_idle = not has_requests

    def request(self) -> None:
        self.is_requested = True

    async def finish(self) -> None:
        """Never returns: other replicas may still need this one's experts until all leave."""
        self.is_idle = True
        await asyncio.Event().wait()
