"""Runs `splitserve` commands inside the test's process, which saves starting Python for each."""

import contextlib
import io
import logging
import os
import signal
import subprocess
from unittest import mock

from splitserve.cli.main import main


def run_in_process(*arguments, variables=None):
    """Returns what `subprocess.run` would. It suits commands that start no service."""
    arguments = [str(argument) for argument in arguments]
    stdout = io.StringIO()
    stderr = io.StringIO()
    with (
        _restoring_signals_and_logging(),
        mock.patch.dict(os.environ, variables or {}),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
    ):
        try:
            main(arguments)
        except SystemExit as ending:
            code = ending.code or 0

    # Given a message in place of a status, Python prints it and exits with 1.
    if isinstance(code, str):
        print(code, file=stderr)
        code = 1
    return subprocess.CompletedProcess(arguments, code, stdout.getvalue(), stderr.getvalue())


@contextlib.contextmanager
def _restoring_signals_and_logging():
    signal_handlers = {stop: signal.getsignal(stop) for stop in (signal.SIGINT, signal.SIGTERM)}
    logger = logging.getLogger("splitserve")
    level = logger.level
    try:
        with mock.patch.multiple(logger, handlers=[], propagate=logger.propagate):
            yield
    finally:
        logger.setLevel(level)
        for stop, handler in signal_handlers.items():
            signal.signal(stop, handler)
