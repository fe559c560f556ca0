"""What every service's main routine shares."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, Protocol

# How long a service that is told to leave goes on with its work. Kubernetes allows 30 s.
DRAIN_SECONDS = 25


class Supervisor(Protocol):
    """Whoever started the service: a person at a terminal, or the launcher."""

    def progress(self, fraction: float) -> None: ...

    def ready(self, address: str, summary: str) -> None: ...

    def on_terminate(self, wind_down: Callable[[], None]) -> None:
        """From now on SIGTERM calls this on the event loop, and no longer ends the process."""

    def leave(self) -> NoReturn:
        """Ends the process after an orderly wind-down. Any thread may call it."""

    def abort(self, message: str) -> NoReturn:
        """Reports why the service cannot go on, and ends the process. Any thread may call it."""


async def run_together(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs all to their end. The first failure cancels the rest and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
