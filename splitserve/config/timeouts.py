"""How long the services wait for each other."""

import math
from dataclasses import dataclass
from typing import Annotated

from splitserve.config.flag import (
    Flag,
)
from splitserve.errors import UserError


@dataclass(frozen=True)
class Timeouts:
    """How long the services wait for each other, in seconds. Tests pass in shorter ones."""

    # A caller pings its peer this often, and a server half as often.
    ping_interval: float = 1
    # A caller gives up on an unanswered ping soon, because it has a stream to rescue.
    caller_ping: float = 3
    # A server only has memory to free, and its clients may be far away.
    server_ping: float = 8
    # A caller pauses at most this long between attempts to connect to a peer that is down.
    reconnect: float = 1

    # Routers probe workers, and gateways probe routers, to find one whose Python hangs.
    probe_interval: float = 0.5
    probe: float = 2
    # A gateway looks up its routers' names, and asks each router what it serves, this often.
    router_discovery: float = 1
    # A router keeps a silent worker that it knows only through Redis for at most this long.
    silent_remote_member: float = 60
    # A router leaves another router's worker alone for this long if their models differ.
    refused_remote_member: float = 60

    # A router exchanges its state with Redis this often, and a fifth as often while that fails.
    redis_sync_interval: float = 0.1
    # One such exchange may take this long.
    redis_sync: float = 3
    # What a router publishes in Redis expires after this long, unless the router renews it.
    redis_expiry: float = 4

    # A router waits this long for another decode worker, which lets `up` restart a small one.
    spare_worker: float = 20
    # A gateway waits this long to resume a stream, which lets a lone router be restarted.
    spare_router: float = 15
    # During that wait, a gateway pauses this long each time that it has tried every router.
    router_retry_interval: float = 0.5
    # A gateway gives a router this long to answer a call that is not a stream.
    router_call: float = 15
    # A router that takes longer than this to give its metrics is left out of them.
    router_metrics: float = 3
    # An HTTP connection stays open this long after a response. That is longer than clients and
    # load balancers keep theirs, because a request that is sent just as it closes is lost.
    idle_connection: float = 75
    # An HTTP connection is closed once it has gone this long with no whole request and no progress.
    request_silence: float = 30
    # A stream that has had nothing to say for this long sends a keep-alive, if its API has them.
    keep_alive: float = 5
    # An HTTP client that takes nothing from its stream for this long has vanished.
    unread_stream: float = 300

    # A reader waits this long to reach a lender, the lookup of its name included.
    lease_connect: float = 4
    # Decode waits this long for prefill's next message. It is less than --stall-timeout, so that
    # there is time left to recompute the prompt.
    lease_silence: float = 240
    # A lender that computes nothing has this long for each of its messages.
    loan_silence: float = 15
    # A file of the disk tier that is not read in this time is a miss.
    disk_read: float = 10
    # One read of announced blocks may take this long.
    block_read: float = 30
    # Requests stop waiting for the blocks of an abandoned read once it has lasted this long.
    stuck_read: float = 3
    # A worker stops once such reads have held most of its cache for this long.
    full_quarantine: float = 60

    # By default, Kubernetes allows a pod 30 s to leave.
    drain_timeout: Annotated[
        float, Flag("Seconds for which a service that is told to leave goes on with its work.")
    ] = 25
    # A draining worker stays this long after its last request, so every router's probe hears of it.
    drain_notice: float = 1
    # After moving its streams away, it stays until none has pulled from it for this long.
    handover_quiet: float = 2
    # Lending to those streams and writing to disk may each keep it for this long at most.
    handover: float = 20

    def __post_init__(self) -> None:
        if not 0 <= self.drain_timeout < math.inf:
            raise UserError(
                f"--drain-timeout should be 0 or more seconds, not {self.drain_timeout}."
            )
