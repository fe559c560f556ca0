"""How calls between services fail, and how those to a hung peer are cut."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from splitserve.errors import PromptTooLongError
from splitserve.rpc.lifecycle import is_this_task_cancelled
from splitserve.rpc.multiplex import MultiplexedCall

# A router puts this key in the trailing metadata of its own errors, which tells them apart from
# its death. The value says whether another router might serve the request.
VERDICT_KEY = "splitserve-verdict"
VERDICT_FINAL = "final"
VERDICT_ELSEWHERE = "elsewhere"

# A caller puts this key in a call's metadata if it will try other routers, and will itself log
# the request if none serves it.
RETRIES_KEY = "splitserve-retries"

# With RESOURCE_EXHAUSTED, this key in the trailing metadata gives the whole seconds to wait.
RETRY_AFTER_KEY = "retry-after"

# With INVALID_ARGUMENT, this key gives a prompt's tokens and the most that fit, as in "9000/8191".
TOO_LONG_KEY = "splitserve-too-long"

# The calls to a peer are cut when it has missed this many probes in a row.
MAX_MISSED_PROBES = 4

_MAX_SHOWN_CHARACTERS = 100


class CallError(Exception):
    """Ends a call with this status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def trailing_metadata(self) -> tuple[tuple[str, str], ...]:
        return ((VERDICT_KEY, VERDICT_FINAL),)


class TryLaterError(CallError):
    """A request is refused now, and is expected to be served after this many seconds."""

    def __init__(self, reason: str, seconds: float) -> None:
        self._seconds = max(1, math.ceil(seconds))
        message = f"{reason} Try again in {self._seconds} s."
        super().__init__(grpc.StatusCode.RESOURCE_EXHAUSTED, message)

    @property
    def trailing_metadata(self) -> tuple[tuple[str, str], ...]:
        return (*super().trailing_metadata, (RETRY_AFTER_KEY, str(self._seconds)))


class TooLongError(CallError):
    def __init__(self, cause: PromptTooLongError) -> None:
        super().__init__(grpc.StatusCode.INVALID_ARGUMENT, str(cause))
        self._lengths = f"{cause.tokens}/{cause.most}"

    @property
    def trailing_metadata(self) -> tuple[tuple[str, str], ...]:
        return (*super().trailing_metadata, (TOO_LONG_KEY, self._lengths))


class TurnedAwayError(CallError):
    """This router cannot take a request now, though another might."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.UNAVAILABLE) -> None:
        super().__init__(code, message)

    @property
    def trailing_metadata(self) -> tuple[tuple[str, str], ...]:
        return ((VERDICT_KEY, VERDICT_ELSEWHERE),)


class OtherWeightsError(TurnedAwayError):
    """An answer cannot go on here, because it began on other weights.

    The code is not UNAVAILABLE, after which a caller that sends no fingerprint would resume.
    """

    def __init__(self, began_on: str, served: str) -> None:
        super().__init__(
            f"The answer began on the weights {began_on[:_MAX_SHOWN_CHARACTERS] or '(unnamed)'}, "
            f"and the workers now hold {served or 'others'}. Send the request again.",
            grpc.StatusCode.FAILED_PRECONDITION,
        )


class OpenCalls:
    """The calls to one peer, which are cut if it stops answering probes.

    gRPC answers pings even for a process whose Python hangs, so it would never end them itself.
    """

    def __init__(self) -> None:
        self._is_cut: dict[MultiplexedCall[Any], bool] = {}
        self._missed_probes = 0

    def __len__(self) -> int:
        return len(self._is_cut)

    @property
    def is_peer_hung(self) -> bool:
        """Until then, a peer that misses probes may only be busy."""
        return self._missed_probes >= MAX_MISSED_PROBES

    @contextmanager
    def holding(self, call: MultiplexedCall[Any]) -> Iterator[None]:
        """Cancels the call on the way out. Reading one that was cut raises UNAVAILABLE."""
        self._is_cut[call] = False
        try:
            yield
        except asyncio.CancelledError:
            if not self._is_cut[call] or is_this_task_cancelled():
                raise
            raise grpc.aio.AioRpcError(
                grpc.StatusCode.UNAVAILABLE,
                initial_metadata=grpc.aio.Metadata(),
                trailing_metadata=grpc.aio.Metadata(),
                details="It stopped answering.",
            ) from None
        finally:
            del self._is_cut[call]
            call.cancel()

    def note_probe(self, was_answered: bool) -> None:
        if was_answered:
            self._missed_probes = 0
            return
        self._missed_probes += 1
        if self.is_peer_hung:
            for call in self._is_cut:
                self._is_cut[call] = True
                call.cancel()
