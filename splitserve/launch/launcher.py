"""Starts services as child processes, follows their reports, and leaves none behind."""

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from splitserve.distributed.environment import RANK_VARIABLES
from splitserve.errors import UserError

_STOP_SECONDS = 3


@dataclass(eq=False)
class Child:
    command: str
    arguments: list[str]
    name: str
    process: subprocess.Popen[bytes]
    link: socket.socket
    unread: bytes = b""
    address: str | None = None
    summary: str = ""
    ready_at: float | None = None
    error: str | None = None

    def cause_of_death(self) -> str:
        code = self.process.wait()
        if self.error:
            return self.error
        who = f"The {self.name} (pid {self.process.pid})"
        if code >= 0:
            return f"{who} exited with status {code}."
        hint = " It may have run out of memory." if code == -signal.SIGKILL else ""
        return f"{who} was ended by {signal.Signals(-code).name}.{hint}"


class Launcher:
    def __init__(self, show_progress: Callable[[str, float], None]) -> None:
        self.children: list[Child] = []
        self._links = selectors.DefaultSelector()
        self._show_progress = show_progress

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
        deadline = time.monotonic() + _STOP_SECONDS
        for child in reversed(self.children):  # workers first, so that none misses its router
            # SIGTERM drains a ready one, and SIGINT makes a starting Python print a traceback.
            child.process.send_signal(signal.SIGINT if child.address else signal.SIGTERM)
            child.process.send_signal(signal.SIGCONT)  # a frozen one must wake to hear it
        for child in self.children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0, deadline - time.monotonic()))
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.process.pid, signal.SIGKILL)
            child.process.wait()

    def start(
        self,
        command: str,
        arguments: list[str],
        name: str | None = None,
        variables: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
        stderr: int | None = None,
    ) -> Child:
        inherited = {key: value for key, value in os.environ.items() if key not in RANK_VARIABLES}
        ours, theirs = socket.socketpair()
        with theirs:
            # -P keeps a folder named splitserve in the working directory from being imported.
            program = [sys.executable, "-P", "-m", "splitserve", command]
            process = subprocess.Popen(
                [*program, f"--launcher-fd={theirs.fileno()}", *arguments],
                stdin=subprocess.DEVNULL,
                stderr=stderr,
                pass_fds=[theirs.fileno(), *descriptors],
                env={**inherited, **(variables or {})},
                start_new_session=True,  # Ctrl-C reaches the launcher alone, which stops the rest
            )
        twins = sum(child.command == command for child in self.children)
        name = name or (f"{command} {twins + 1}" if twins else command)
        child = Child(command, arguments, name, process, ours)
        self.children.append(child)
        self._links.register(ours, selectors.EVENT_READ, child)
        return child

    def wait_until_ready(self) -> None:
        while not all(child.address for child in self.children):
            if dead := self.follow():
                raise UserError(dead.cause_of_death())

    def wait_for_death(self) -> Child:
        while not (dead := self.follow()):
            pass
        return dead

    def follow(self, seconds: float | None = None) -> Child | None:
        """Takes the next reports. Returns a child if it has ended."""
        for key, _ in self._links.select(seconds):
            child: Child = key.data
            if not (data := child.link.recv(1 << 16)):
                self._links.unregister(child.link)
                self.children.remove(child)
                child.link.close()
                return child
            *lines, child.unread = (child.unread + data).split(b"\n")
            for report in map(json.loads, lines):
                if "progress" in report:
                    self._show_progress(child.name, report["progress"])
                elif "error" in report:
                    child.error = report["error"]
                else:
                    child.address, child.summary = report["address"], report["summary"]
                    child.ready_at = time.monotonic()
        return None
