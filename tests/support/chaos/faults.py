"""What can happen to a service. Each fault strikes at once, and returns when it is over."""

import asyncio

import numpy as np

from splitserve.config import Timeouts

# Peers give up on a frozen service after a ping has gone unanswered for `caller_ping`.
_NOTICED_SECONDS = Timeouts.ping_interval + Timeouts.caller_ping + 1
_BRIEF_SECONDS = 0.5
_POLL_SECONDS = 0.02


async def kill(service, source):
    await service.kill_on_loop()
    await asyncio.sleep(source.uniform(0, _BRIEF_SECONDS))
    await service.start_on_loop()


async def restart(service, source):
    """This is an operator's restart, which begins with a drain."""
    service.terminate()
    while service.is_running:
        await asyncio.sleep(_POLL_SECONDS)
    await service.start_on_loop()


async def freeze(service, source):
    with service.frozen():
        await asyncio.sleep(_NOTICED_SECONDS)


async def brief_freeze(service, source):
    with service.frozen():
        await asyncio.sleep(source.uniform(0, _BRIEF_SECONDS))


async def disconnect(service, source):
    with service.disconnected():
        await asyncio.sleep(source.uniform(0, _BRIEF_SECONDS))


FAULTS = [kill, restart, freeze, brief_freeze, disconnect]


def damage_blocks(blocks, source):
    """Flips a bit of one block, loses it, or shifts its entries."""
    block = blocks[source.randrange(len(blocks))]
    match source.choice(["flip", "lose", "shift"]):
        case "flip":
            block[source.randrange(len(block))] ^= np.uint64(1 << source.randrange(64))
        case "lose":
            block[:] = 0
        case "shift":
            block[:] = np.roll(block, 1)
