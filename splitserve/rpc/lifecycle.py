"""What the main routine of every service shares."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, NoReturn, Protocol

from splitserve.errors import UserError


class Supervisor(Protocol):
    """Whoever started the service: a person at a terminal, the launcher, or a test.

    A service that has wound down returns from its `run_*` function, and one that cannot go on
    raises UserError. `leave` and `abort` are for threads, which can do neither.
    """

    # This is set by `ready`.
    is_ready: bool

    def progress(self, fraction: float) -> None:
        """Reports how much of the model has been loaded."""

    def ready(self, address: str, summary: str) -> None:
        """Reports that the service takes requests."""

    def on_terminate(self, wind_down: Callable[[], None]) -> None:
        """From now on SIGTERM calls `wind_down` on the event loop, and does not end the process."""

    def on_interrupt(self, hurry: Callable[[], None]) -> None:
        """From now on SIGINT calls `hurry` on the event loop, and ends the process soon after."""

    def leave(self) -> NoReturn:
        """Ends the process after an orderly wind-down."""

    def abort(self, message: str) -> NoReturn:
        """Reports why the service cannot go on, and ends the process."""


class InProcessSupervisor:
    """Supervises a service that runs as a task of its caller's event loop."""

    def __init__(self) -> None:
        self.is_ready = False
        # This gets the service's address once it is ready.
        self.address: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        # Calling this has the effect that SIGTERM has on a process.
        self.wind_down: Callable[[], None] | None = None
        # This is the same for SIGINT, if the service has asked to hear of it.
        self.hurry: Callable[[], None] | None = None

    def progress(self, fraction: float) -> None:
        pass

    def ready(self, address: str, summary: str) -> None:
        self.is_ready = True
        self.address.set_result(address)

    def on_terminate(self, wind_down: Callable[[], None]) -> None:
        self.wind_down = wind_down

    def on_interrupt(self, hurry: Callable[[], None]) -> None:
        self.hurry = hurry

    def leave(self) -> NoReturn:
        raise asyncio.CancelledError

    def abort(self, message: str) -> NoReturn:
        raise UserError(message)


async def run_together(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs all to their end. The first failure cancels the rest and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def run_until_first(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Runs all until one ends, cancels the rest, and raises that one's failure if it had one."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait(tasks)
    for task in done:
        task.result()


async def cancel_and_wait(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancels the tasks and returns when they have ended. Their failures are dropped."""
    cancelled = list(tasks)
    for task in cancelled:
        task.cancel()
    await asyncio.gather(*cancelled, return_exceptions=True)


def is_this_task_cancelled() -> bool:
    """Whether the running task has been asked to stop, even if that has not reached it."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
