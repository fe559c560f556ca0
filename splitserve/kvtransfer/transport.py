"""What a transport does: it exposes this rank's pool and reads from other ranks' pools."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

# Each row of spans is an offset in the peer's pool, an offset in ours, and a number of bytes.
Spans = NDArray[np.int64]

Result = TypeVar("Result")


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


def is_over_tcp(name: str) -> bool:
    """Whether a transport's name, such as ucx/rc_verbs+tcp, has TCP among its lanes."""
    return "tcp" in name.rpartition("/")[2].split("+")


def uncancellable_future() -> Future[Any]:
    """Makes a future for a read. Cancelling one would claim that its writes had stopped."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def read_all(
    transport: Transport, reads: list[tuple[Peer, Spans]], result: Callable[[], Result]
) -> Future[Result]:
    """Starts several reads. Once all have ended, the future gets a failure or `result()`."""
    outcome: Future[Result] = uncancellable_future()
    futures = [_start_read(transport, peer, spans) for peer, spans in reads]
    # Each read takes one of these as it ends. The one that finds none left is the last.
    others_to_end = threading.Semaphore(max(0, len(futures) - 1))

    def conclude(_: object = None) -> None:
        if others_to_end.acquire(blocking=False):
            return
        try:
            for future in futures:
                future.result()
            outcome.set_result(result())
        except Exception as error:
            outcome.set_exception(error)

    for future in futures:
        future.add_done_callback(conclude)
    if not futures:
        conclude()
    return outcome


def _start_read(transport: Transport, peer: Peer, spans: Spans) -> Future[None]:
    """Returns even a failure to start as a future, since earlier reads must still be waited for."""
    try:
        return transport.read(peer, spans)
    except Exception as error:
        failed: Future[None] = Future()
        failed.set_exception(error)
        return failed
