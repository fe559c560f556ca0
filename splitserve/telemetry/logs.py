"""Log lines, as text or as JSON."""

import json
import logging
import sys
from datetime import UTC, datetime
from urllib.parse import quote

from splitserve.config import LogConfig

_PLAIN_LOGS = LogConfig()


def set_up_logging(service: str, config: LogConfig = _PLAIN_LOGS) -> None:
    handler = _StandardErrorHandler()
    if config.disable_log_requests:
        # Only the lines of `log_request` have fields.
        handler.addFilter(lambda record: not hasattr(record, "fields"))
    if config.log_format == "json":
        handler.setFormatter(_JsonFormatter(service))
    else:
        handler.setFormatter(logging.Formatter(f"%(asctime)s {service}: %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("splitserve")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(config.log_level.upper())


def format_warning(message: str) -> str:
    """Gives a warning the form of a log line, for a caller that must write it by itself."""
    logger = logging.getLogger("splitserve")
    record = logger.makeRecord(logger.name, logging.WARNING, "", 0, message, (), None)
    return logger.handlers[0].format(record) if logger.handlers else message


def log_request(log: logging.Logger, request_id: str, **facts: object) -> None:
    """Logs a request's outcome. Values are escaped in text, so that no id can forge a line."""
    fields = {"request": request_id, **facts}
    line = " ".join(f"{name}={quote(str(value))}" for name, value in fields.items())
    log.info("%s", line, extra={"fields": fields})


class _StandardErrorHandler(logging.Handler):
    """Looks up `sys.stderr` for each line, because a service puts a queue in its place."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(f"{self.format(record)}\n")
        except Exception:
            self.handleError(record)


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
        }
        fields = getattr(record, "fields", None) or {"message": super().format(record)}
        return json.dumps(entry | fields)
