"""Runs one service as a process, started by a person or by the launcher.

`run_service` gives the service a `Supervisor` that suits whoever started it, and runs it on an
event loop. Until the service asks to handle SIGTERM or SIGINT, each ends the process at once. The
process exits with 0 after a wind-down or a signal, and with 1 on an error.
"""

import asyncio
import contextlib
import ctypes
import json
import logging
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import uvloop

from splitserve.errors import UserError
from splitserve.launch.progress import LoadingBars
from splitserve.rpc.lifecycle import Supervisor
from splitserve.rpc.network import allow_many_connections
from splitserve.telemetry.output import finish_output, never_block_on_output

log = logging.getLogger(__name__)

# This prctl option names a signal that Linux sends to a process when its parent ends.
_PR_SET_PDEATHSIG = 1
# A launcher kills its children 3 s after it has interrupted them.
_HURRY_SECONDS = 2.5
_SHOW_CURSOR = "\x1b[?25h"


class _ProcessSupervisor:
    is_ready = False

    def on_terminate(self, wind_down: Callable[[], None]) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, wind_down)

    def on_interrupt(self, hurry: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()

        def hurry_and_leave() -> None:
            loop.call_later(_HURRY_SECONDS, self.leave)
            hurry()

        loop.add_signal_handler(signal.SIGINT, hurry_and_leave)

    def leave(self) -> NoReturn:
        _exit(0)


class TerminalSupervisor(_ProcessSupervisor):
    """Reports to a person, through progress bars and the log."""

    def __init__(self) -> None:
        self._bars = LoadingBars()

    def progress(self, fraction: float) -> None:
        self._bars.show("weights", fraction)

    def ready(self, address: str, summary: str) -> None:
        self.is_ready = True
        self._bars.close()
        log.info("Ready at %s (%s)", address, summary)

    def abort(self, message: str) -> NoReturn:
        self._bars.close()
        print(f"Error: {message}", file=sys.stderr)
        _exit(1)


class LauncherSupervisor(_ProcessSupervisor):
    """Reports to the launcher in lines of JSON, and ends this process when the launcher ends."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._reported_percent = -1
        if sys.platform == "linux":
            # Unlike the thread below, this works even while the process is stopped or stuck.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        threading.Thread(target=self._exit_with_launcher, daemon=True).start()

    def progress(self, fraction: float) -> None:
        percent = int(fraction * 100)
        if percent != self._reported_percent:
            self._reported_percent = percent
            self._send(progress=fraction)

    def ready(self, address: str, summary: str) -> None:
        self.is_ready = True
        self._send(address=address, summary=summary)

    def abort(self, message: str) -> NoReturn:
        self._send(error=message)
        _exit(1)

    def _send(self, **message: Any) -> None:
        with contextlib.suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _exit_with_launcher(self) -> None:
        # The launcher never writes, so this returns only when its end of the socket closes.
        with contextlib.suppress(OSError):
            self._socket.recv(1)
        _exit(1)


def run_service(
    serve: Callable[[Supervisor], Coroutine[Any, Any, None]], launcher_fd: int | None
) -> NoReturn:
    never_block_on_output()
    supervisor = TerminalSupervisor() if launcher_fd is None else LauncherSupervisor(launcher_fd)

    async def main() -> NoReturn:
        try:
            await serve(supervisor)
            supervisor.leave()
        except UserError as error:
            supervisor.abort(str(error))
        except Exception:
            traceback.print_exc()
        _exit(1)

    allow_many_connections()
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: _exit(0))
    uvloop.run(main())
    _exit(1)


def _exit(code: int) -> NoReturn:
    """Skips Python's shutdown, which would wait for a model step or a load to finish."""
    try:
        if sys.stderr.isatty():
            # A progress bar may have hidden the cursor.
            sys.stderr.write(_SHOW_CURSOR)
        sys.stderr.flush()
        finish_output()
    finally:
        os._exit(code)
