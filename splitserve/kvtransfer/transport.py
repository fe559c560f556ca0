"""What a transport does: it exposes this rank's pool and reads from other ranks' pools."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Spans = NDArray[np.int64]  # [n, 3]: offset in the peer's pool, offset in ours, bytes


class TransferError(Exception):
    """A hand-off did not deliver. Nothing is lost, as the prompt can be recomputed."""


@dataclass(frozen=True)
class Peer:
    name: str
    endpoint: bytes


class Transport(Protocol):
    @property
    def name(self) -> str:
        """The kind, and after a slash what carried the latest read, if there is a choice."""

    @property
    def peer(self) -> Peer:
        """How others reach this pool."""

    def read(self, peer: Peer, spans: Spans) -> Future[None]:
        """Copies into this pool. The future ends, well or badly, only once no byte can land."""

    def close(self) -> None: ...


def uncancellable_future() -> Future[Any]:
    """Cancelling would claim that writes have stopped when they have not."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future
