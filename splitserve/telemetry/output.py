"""Standard output and error that never hold up a service, whoever reads them or fails to.

All that Python writes, from log lines to tracebacks and progress bars, joins a bounded queue, which
a thread empties. Lines that do not fit, or that the file refuses, are dropped and counted.
"""

import atexit
import io
import os
import select
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from splitserve.telemetry.logs import format_warning

QUEUE_BYTES = 1 << 20
# An exit waits this long for all that is queued, and then as long again for the last lines alone.
_EXIT_WAIT_SECONDS = 1
_LAST_LINES_BYTES = 16 << 10

_queues: list["QueuedOutput"] = []


class QueuedOutput(io.RawIOBase):
    """Writes to a descriptor from a thread. The oldest lines give way, as the last say the most."""

    def __init__(self, descriptor: int, describe_loss: Callable[[int], str]) -> None:
        self.dropped_lines = 0
        self._descriptor = descriptor
        self._own_descriptor = os.dup(descriptor)
        self._describe_loss = describe_loss
        self._reported_lines = 0
        self._pieces: deque[bytes] = deque()
        self._queued_bytes = 0
        self._is_writing = False
        # The lock is reentrant, because a signal's handler may interrupt a write and then exit.
        self._changed = threading.Condition(threading.RLock())
        threading.Thread(target=self._keep_writing, name="output", daemon=True).start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._own_descriptor)

    def write(self, data: Any) -> int:
        piece = bytes(data)
        with self._changed:
            self._pieces.append(piece)
            self._queued_bytes += len(piece)
            self.keep_last(QUEUE_BYTES)
            self._changed.notify_all()
        return len(piece)

    def keep_last(self, byte_count: int) -> None:
        """Drops the oldest pieces until the rest fit. The newest stays, however long it is."""
        with self._changed:
            while self._queued_bytes > byte_count and len(self._pieces) > 1:
                self.dropped_lines += self._take_oldest().count(b"\n")

    def wait_until_written(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._pieces or self._is_writing), seconds)

    def _take_oldest(self) -> bytes:
        piece = self._pieces.popleft()
        self._queued_bytes -= len(piece)
        return piece

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pieces)
                self._is_writing = True
                batch = self._take_batch()
                dropped_lines = self.dropped_lines
            self._report_loss(dropped_lines)
            unwritten = self._write_out(batch)
            with self._changed:
                self.dropped_lines += unwritten.count(b"\n")
                self._is_writing = False
                self._changed.notify_all()

    def _take_batch(self) -> bytes:
        """A pipe keeps a write of up to PIPE_BUF bytes whole, among those of other processes."""
        batch = self._take_oldest()
        while self._pieces and len(batch) + len(self._pieces[0]) <= select.PIPE_BUF:
            batch += self._take_oldest()
        return batch

    def _report_loss(self, dropped_lines: int) -> None:
        if dropped_lines > self._reported_lines:
            notice = self._describe_loss(dropped_lines - self._reported_lines)
            if not self._write_out(f"{notice}\n".encode()):
                self._reported_lines = dropped_lines

    def _write_out(self, data: bytes) -> bytes:
        """Returns the part that the file refused."""
        while data:
            try:
                data = data[os.write(self._own_descriptor, data) :]
            except BlockingIOError:
                # The parent process has made the descriptor non-blocking.
                room = select.poll()
                room.register(self._own_descriptor, select.POLLOUT)
                room.poll()
            except OSError:
                break
        return data


def never_block_on_output() -> None:
    """Puts queues behind `sys.stdout` and `sys.stderr`, unless they have been replaced already."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None or stream is not getattr(sys, f"__{name}__"):
            continue
        queue = QueuedOutput(stream.fileno(), _describe_loss)
        _queues.append(queue)
        _make_direct_writes_fail_when_full(stream.fileno())
        raw: Any = queue
        text = io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)
        setattr(sys, name, text)
    atexit.register(finish_output)


def dropped_lines() -> int:
    """Counts the lines that this process has dropped."""
    return sum(queue.dropped_lines for queue in _queues)


def finish_output() -> None:
    """Gives the queued lines a short time to get out. Call it before `os._exit`."""
    _wait_for_queues()
    for queue in _queues:
        queue.keep_last(_LAST_LINES_BYTES)
    _wait_for_queues()


def _wait_for_queues() -> None:
    deadline = time.monotonic() + _EXIT_WAIT_SECONDS
    for queue in _queues:
        queue.wait_until_written(deadline - time.monotonic())


def _describe_loss(line_count: int) -> str:
    return format_warning(f"{line_count} lines were dropped here, as the output did not take them.")


def _make_direct_writes_fail_when_full(descriptor: int) -> None:
    """Native libraries write to the descriptor itself, and must not wait for its reader either.

    The pipe or terminal is opened anew, because the shell shares the flags of the inherited one.
    """
    if stat.S_ISFIFO(os.fstat(descriptor).st_mode) or os.isatty(descriptor):
        with suppress(OSError):
            flags = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY
            reopened = os.open(f"/proc/self/fd/{descriptor}", flags)
            os.dup2(reopened, descriptor)
            os.close(reopened)
