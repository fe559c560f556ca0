"""Restarts the services of `up` that die, with exponential back-off for one that keeps dying."""

import logging
import time
from typing import NoReturn

from splitserve.launch.launcher import Child, Launcher

log = logging.getLogger(__name__)

_FIRST_DELAY_SECONDS = 0.5
_LONGEST_DELAY_SECONDS = 60
# A service that dies after serving for this long starts again from the first delay.
_STABLE_SECONDS = 60


def restart_delay(previous: float, seconds_in_service: float) -> float:
    if not previous or seconds_in_service > _STABLE_SECONDS:
        return _FIRST_DELAY_SECONDS
    return min(2 * previous, _LONGEST_DELAY_SECONDS)


def keep_running(launcher: Launcher) -> NoReturn:
    """Restarts each child that fails. One that exits with 0, as after a drain, stays gone."""
    last_delays: dict[str, float] = {}
    restart_times: dict[Child, float] = {}
    while True:
        timeout = min(restart_times.values()) - time.monotonic() if restart_times else None
        dead = launcher.read_reports(timeout)
        if dead and dead.process.wait() == 0:
            log.info("The %s has left.", dead.name)
        elif dead:
            seconds_in_service = time.monotonic() - dead.ready_at if dead.ready_at else 0
            delay = restart_delay(last_delays.get(dead.name, 0), seconds_in_service)
            log.warning("%s Restarting it in %g s.", dead.cause_of_death(), delay)
            last_delays[dead.name] = delay
            restart_times[dead] = time.monotonic() + delay

        for child, restart_time in list(restart_times.items()):
            if restart_time <= time.monotonic():
                del restart_times[child]
                launcher.start(child.command_line, name=child.name)
