"""Sorts the log lines of in-process services by the service that wrote them."""

import contextlib
import logging

from tests.support.harness.loop import CURRENT_PROCESS

_LOGGERS = ("splitserve", "asyncio", "grpc", "uvicorn")


class _ServiceHandler(logging.Handler):
    def emit(self, record):
        process = CURRENT_PROCESS.get()
        # A killed process would have had no time to write anything.
        if process and not process.is_killed:
            process.log.append(f"{process.name}: {self.format(record)}\n")


_HANDLER = _ServiceHandler()


@contextlib.contextmanager
def capturing_logs():
    """Uses may nest. Only the outermost one changes the loggers, and it restores them."""
    product = logging.getLogger("splitserve")
    with contextlib.ExitStack() as stack:
        stack.callback(product.setLevel, product.level)
        product.setLevel(logging.INFO)
        for logger in map(logging.getLogger, _LOGGERS):
            if _HANDLER not in logger.handlers:
                logger.addHandler(_HANDLER)
                stack.callback(logger.removeHandler, _HANDLER)
        yield
