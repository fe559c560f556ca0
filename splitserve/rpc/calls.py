"""How calls between services fail, and how those to a hung peer are cut."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc

from splitserve.rpc.multiplex import Call


class CallError(Exception):
    """Ends a call with this status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class TurnedAwayError(CallError):
    """This router cannot take a request now, though another might."""

    def __init__(self, message: str) -> None:
        super().__init__(grpc.StatusCode.UNAVAILABLE, message)


# In trailing metadata, it tells a router's own errors from its death: "final" or "elsewhere".
VERDICT_KEY = "splitserve-verdict"
# In a call's metadata, it says that the caller tries other routers, and logs it if none will do.
RETRIES_KEY = "splitserve-retries"


class OpenCalls:
    """The calls to one peer. gRPC answers pings for a process whose Python hangs, so whoever
    finds that out by other means cuts them."""

    MOST_MISSED_PROBES = 4

    def __init__(self) -> None:
        self._is_cut: dict[Call[Any], bool] = {}
        self._missed = 0

    def __bool__(self) -> bool:
        return bool(self._is_cut)

    @contextmanager
    def holding(self, call: Call[Any]) -> Iterator[None]:
        """Cancels the call on the way out. One that was cut raises UNAVAILABLE."""
        self._is_cut[call] = False
        try:
            yield
        except asyncio.CancelledError:
            task, nothing = asyncio.current_task(), grpc.aio.Metadata()
            if not self._is_cut[call] or (task and task.cancelling()):
                raise
            code = grpc.StatusCode.UNAVAILABLE
            raise grpc.aio.AioRpcError(code, nothing, nothing, "It stopped answering.") from None
        finally:
            del self._is_cut[call]
            call.cancel()

    def note_probe(self, was_answered: bool) -> None:
        self._missed = 0 if was_answered else self._missed + 1
        if self._missed >= self.MOST_MISSED_PROBES:
            for call in self._is_cut:
                self._is_cut[call] = True
                call.cancel()
