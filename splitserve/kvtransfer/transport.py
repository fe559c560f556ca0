"""What a transport does: it exposes this rank's pool and reads from other ranks' pools."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

# Each row of spans is an offset in the peer's pool, an offset in ours, and a number of bytes.
Spans = NDArray[np.int64]


class TransferError(Exception):
    """A hand-off did not deliver. Nothing is lost, as the prompt can be recomputed."""


@dataclass(frozen=True)
class Peer:
    """Another rank's pool, as its transport describes it."""

    name: str
    endpoint: bytes


class Transport(Protocol):
    @property
    def name(self) -> str:
        """The kind of transport, and after a slash the lane of the latest read, as in ucx/tcp."""

    @property
    def peer(self) -> Peer:
        """How others reach this pool."""

    def read(self, peer: Peer, spans: Spans) -> Future[None]:
        """Copies into this pool. The future ends, well or badly, only once no byte can land."""

    def close(self) -> None: ...


def uncancellable_future() -> Future[Any]:
    """Makes a future for a read. Cancelling one would claim that its writes had stopped."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
