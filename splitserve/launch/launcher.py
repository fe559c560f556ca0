"""Starts services as child processes, follows their reports, and leaves none behind.

Each child gets one end of a socket pair, on which it writes lines of JSON (see `process.py`): its
loading progress, then its address once it is ready, or else an error. The socket closes when
either process ends, which is how each side learns of the other's death.
"""

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from splitserve.distributed.environment import RANK_VARIABLES
from splitserve.errors import UserError
from splitserve.launch.command_line import CommandLine

# Children that are told to stop have this long before they are killed.
_STOP_SECONDS = 3
_READ_BYTES = 1 << 16


@dataclass(eq=False)
class Child:
    # A restart runs this, so it may be replaced with what the next start needs.
    command_line: CommandLine
    name: str
    process: subprocess.Popen[bytes]
    link: socket.socket
    partial_report: bytes = b""

    # The child's reports fill in the rest. The address is empty until the child is ready.
    address: str = ""
    summary: str = ""
    ready_at: float | None = None
    error: str | None = None

    @property
    def is_ready(self) -> bool:
        return self.ready_at is not None

    def cause_of_death(self) -> str:
        code = self.process.wait()
        if self.error:
            return self.error
        subject = f"The {self.name} (pid {self.process.pid})"
        if code >= 0:
            return f"{subject} exited with status {code}."
        hint = " It may have run out of memory." if code == -signal.SIGKILL else ""
        return f"{subject} was ended by {signal.Signals(-code).name}.{hint}"


class Launcher:
    """A context manager that stops all of its children on the way out."""

    def __init__(self, show_progress: Callable[[str, float], None] | None = None) -> None:
        self.children: list[Child] = []
        self._links = selectors.DefaultSelector()
        self._show_progress = show_progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A second Ctrl-C must not cut the clean-up short.
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, signal.SIG_IGN)
        deadline = time.monotonic() + _STOP_SECONDS

        # Workers were started last and are stopped first, so that none misses its router.
        for child in reversed(self.children):
            # SIGTERM would drain a ready child, and SIGINT would make a Python that is still
            # starting print a traceback.
            child.process.send_signal(signal.SIGINT if child.is_ready else signal.SIGTERM)
            # A frozen child has to wake before it can handle the signal.
            child.process.send_signal(signal.SIGCONT)

        for child in self.children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0, deadline - time.monotonic()))
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.process.pid, signal.SIGKILL)
            child.process.wait()

    def start(
        self,
        command_line: CommandLine,
        *,
        name: str | None = None,
        rank_variables: dict[str, str] | None = None,
        descriptors: Sequence[int] = (),
        stderr: int | None = None,
    ) -> Child:
        """Starts a child. It has a rank only if `rank_variables` give it one."""
        environment = {
            variable: value
            for variable, value in command_line.environment.items()
            if variable not in RANK_VARIABLES
        }
        environment.update(rank_variables or {})

        link, child_link = socket.socketpair()
        with child_link:
            # -P keeps a folder named splitserve in the working directory from being imported.
            program = [sys.executable, "-P", "-m", "splitserve", command_line.command]
            process = subprocess.Popen(
                [*program, f"--launcher-fd={child_link.fileno()}", *command_line.arguments],
                stdin=subprocess.DEVNULL,
                stderr=stderr,
                pass_fds=[child_link.fileno(), *descriptors],
                env=environment,
                # Ctrl-C then reaches the launcher alone, which stops the children in order.
                start_new_session=True,
            )
        child = Child(command_line, name or self._next_name(command_line.command), process, link)
        self.children.append(child)
        self._links.register(link, selectors.EVENT_READ, child)
        return child

    def _next_name(self, command: str) -> str:
        """Names the children of one command "decode", "decode 2", and so on."""
        count = len(self.children_running(command))
        return f"{command} {count + 1}" if count else command

    def children_running(self, command: str) -> list[Child]:
        return [child for child in self.children if child.command_line.command == command]

    def wait_until_ready(self) -> None:
        while not all(child.is_ready for child in self.children):
            dead = self.read_reports()
            if dead:
                raise UserError(dead.cause_of_death())

    def wait_for_death(self) -> Child:
        while True:
            dead = self.read_reports()
            if dead:
                return dead

    def read_reports(self, timeout: float | None = None) -> Child | None:
        """Waits for the children's next reports. Returns a child if it has ended."""
        for key, _ in self._links.select(timeout):
            child: Child = key.data
            data = child.link.recv(_READ_BYTES)
            if not data:
                self._links.unregister(child.link)
                self.children.remove(child)
                child.link.close()
                return child
            *lines, child.partial_report = (child.partial_report + data).split(b"\n")
            for line in lines:
                self._take_report(child, json.loads(line))
        return None

    def _take_report(self, child: Child, report: dict[str, Any]) -> None:
        if "progress" in report:
            if self._show_progress:
                self._show_progress(child.name, report["progress"])
        elif "error" in report:
            child.error = report["error"]
        else:
            child.address = report["address"]
            child.summary = report["summary"]
            child.ready_at = time.monotonic()
