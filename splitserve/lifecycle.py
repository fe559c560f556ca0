"""What every service's main routine shares."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NoReturn, Protocol


class Listener(Protocol):
    """Whoever started the service: a person at a terminal, or the launcher."""

    def progress(self, fraction: float) -> None: ...

    def ready(self, address: str, summary: str) -> None: ...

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
