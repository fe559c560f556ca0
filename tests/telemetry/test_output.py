"""A service goes on, whatever becomes of its output."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from splitserve.telemetry.output import QUEUE_BYTES, QueuedOutput

LINES = 30_000
DROPPED = r"(\d+) lines were dropped"
# The service writes far more than a pipe and the queue hold, in every way that a process can. It
# then gives the count of dropped lines on another descriptor, and fails.
NOISY_SERVICE = f"""
import ctypes, logging, os, sys, warnings
from splitserve.errors import UserError
from splitserve.launch.process import run_service
from splitserve.config import LogConfig
from splitserve.telemetry.logs import set_up_logging
from splitserve.telemetry.output import dropped_lines

async def serve(supervisor):
    for number in range({LINES}):
        logging.getLogger("splitserve.test").info("line %d", number)
    if sys.argv[2] == "all":
        print("printed " * 20_000, flush=True)
        warnings.warn("warned")
        logging.getLogger("library").error("logged by a library")
        for _ in range(100):
            ctypes.CDLL(None).write(2, b"n" * 1000, 1000)
    os.write(int(sys.argv[1]), b"%d" % dropped_lines())
    raise UserError("The last words.")

set_up_logging("test", LogConfig("json"))
run_service(serve, None)
"""


def make_noise(output, kinds):
    """Returns the process once it has written everything, and the lines dropped by then."""
    ours, theirs = os.pipe()
    command = [sys.executable, "-c", NOISY_SERVICE, str(theirs), kinds]
    process = subprocess.Popen(command, stdout=output, stderr=output, pass_fds=[theirs])
    os.close(theirs)
    try:
        return process, int(os.read(ours, 100))
    except BaseException:
        process.kill()
        raise
    finally:
        os.close(ours)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "fault",
    [
        "unread",
        pytest.param("closed", marks=pytest.mark.full),
        pytest.param("/dev/full", marks=pytest.mark.full),
    ],
)
def test_a_service_neither_waits_for_its_output_nor_hangs_at_exit(fault):
    reading, writing = os.pipe()
    with (
        os.fdopen(reading, "rb") as reader,
        os.fdopen(writing, "wb") as pipe,
        Path("/dev/full").open("wb") as full,
    ):
        if fault == "closed":
            reader.close()
        process, dropped = make_noise(full if fault == "/dev/full" else pipe, "all")
        assert dropped > 0
        assert process.wait() == 1
        # Whoever shares the pipe, as a shell does, still has a blocking one.
        assert os.get_blocking(writing)


@pytest.mark.full
def test_a_slow_reader_gets_a_fatal_errors_last_lines_and_the_count_of_those_dropped():
    process, _ = make_noise(subprocess.PIPE, "log lines")
    output = b""
    with process:
        # At this rate, the whole queue would take longer than an exit waits.
        while data := os.read(process.stderr.fileno(), 16 << 10):
            output += data
            time.sleep(0.05)
    *lines, last_line = output.decode().splitlines()
    assert last_line == "Error: The last words."
    messages = [json.loads(line)["message"] for line in lines]
    written = [message for message in messages if message.startswith("line ")]
    assert written[-1] == f"line {LINES - 1}"
    assert len(written) + sum(map(int, re.findall(DROPPED, " ".join(messages)))) == LINES


@pytest.mark.parametrize("is_blocking", [True, False])
def test_every_line_is_written_whole_and_in_order_or_else_counted(is_blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, is_blocking)
    lines = [f"{number:0999}\n" for number in range(3 * QUEUE_BYTES // 1000)]
    with os.fdopen(reading) as reader, os.fdopen(writing, "wb"):
        queue = QueuedOutput(writing, lambda count: f"{count} lines were dropped")
        for line in lines:
            queue.write(line.encode())
        assert queue.dropped_lines > len(lines) / 2

        expected = 0
        while expected < len(lines):
            line = reader.readline()
            if notice := re.match(DROPPED, line):
                expected += int(notice[1])
            else:
                assert line == lines[expected]
                expected += 1
