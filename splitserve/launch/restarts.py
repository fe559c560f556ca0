"""Restarts the services of `up` that die, waiting longer for one that keeps dying."""

import logging
import time
from typing import NoReturn

from splitserve.launch.launcher import Child, Launcher

log = logging.getLogger(__name__)

_FIRST_DELAY_SECONDS = 0.5
_LONGEST_DELAY_SECONDS = 60
_STABLE_SECONDS = 60  # after this long in service, a death starts again from the first delay


def restart_delay(previous: float, seconds_in_service: float) -> float:
    if not previous or seconds_in_service > _STABLE_SECONDS:
        return _FIRST_DELAY_SECONDS
    return min(2 * previous, _LONGEST_DELAY_SECONDS)


def keep_running(launcher: Launcher) -> NoReturn:
    delays: dict[str, float] = {}
    due: dict[Child, float] = {}
    while True:
        soonest = min(due.values(), default=None)
        if dead := launcher.follow(None if soonest is None else soonest - time.monotonic()):
            cause = dead.cause_of_death()
            if dead.process.returncode == 0:
                log.info("The %s has left.", dead.name)
            else:
                served = time.monotonic() - dead.ready_at if dead.ready_at else 0
                delay = delays[dead.name] = restart_delay(delays.get(dead.name, 0), served)
                log.warning("%s Restarting it in %g s.", cause, delay)
                due[dead] = time.monotonic() + delay
        for child in [child for child, when in due.items() if when <= time.monotonic()]:
            del due[child]
            launcher.start(child.command, child.arguments, child.name)
