"""The one event loop on which all in-process services run, on a background thread.

grpc.aio works best with a single loop in a process. To let a test still treat a service as a
process, the loop knows which service each task belongs to, and can suspend or end them together.
"""

import asyncio
import contextvars
import functools
import threading
import weakref

import uvloop

_CALL_SECONDS = 60
_THREAD_NAME = "services"

# A task inherits this from the one that made it, and so does work that it hands to a thread.
CURRENT_PROCESS = contextvars.ContextVar("process", default=None)


class Process:
    """Stands for a service's operating-system process: all the tasks that descend from `main`."""

    def __init__(self, name, log, interface, main):
        self.name = name
        self.interface = interface
        # Its log lines are appended to this list.
        self.log = log
        self.is_killed = False
        self.tasks = weakref.WeakSet()
        # While it is suspended, these are the callbacks that would have run. Otherwise it is None.
        self.postponed = None
        context = contextvars.Context()
        context.run(CURRENT_PROCESS.set, self)
        self.main = asyncio.create_task(main, context=context)

    def suspend(self):
        if self.postponed is None:
            self.postponed = []
            service_loop().count_suspended(1)

    def resume(self):
        if self.postponed is None:
            return
        postponed = self.postponed
        self.postponed = None
        service_loop().count_suspended(-1)
        for schedule in postponed:
            schedule()

    async def kill(self):
        self.is_killed = True
        self.resume()
        # The main task goes first, because it needs the others to close its servers.
        await _cancel([self.main])
        await _cancel(list(self.tasks))


class ServiceLoop(uvloop.Loop):
    _suspended = 0

    def run(self, coroutine, seconds=_CALL_SECONDS):
        """Runs a coroutine for another thread, and returns its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self).result(seconds)

    def call(self, function, *arguments):
        """Calls a function on the loop from any thread, and returns its result."""
        if threading.current_thread().name == _THREAD_NAME:
            return function(*arguments)

        async def call_on_loop():
            return function(*arguments)

        return self.run(call_on_loop())

    def create_task(self, coroutine, *, context=None, **options):
        task = super().create_task(coroutine, context=context, **options)
        process = CURRENT_PROCESS.get() if context is None else context.get(CURRENT_PROCESS)
        if process:
            process.tasks.add(task)
            task.process = process
        return task

    def count_suspended(self, change):
        """While no process is suspended, callbacks take uvloop's own and much faster path."""
        self._suspended += change
        self.call_soon = self._call_soon_or_postpone if self._suspended else super().call_soon

    def _call_soon_or_postpone(self, callback, *arguments, context=None):
        """Every step of a task is scheduled here, along with the task's context."""
        process = None if context is None else context.get(CURRENT_PROCESS)
        if process is None or process.postponed is None:
            return super().call_soon(callback, *arguments, context=context)
        schedule = functools.partial(
            self._call_soon_or_postpone, callback, *arguments, context=context
        )
        process.postponed.append(schedule)
        return asyncio.Handle(callback, arguments, self, context)

    def default_exception_handler(self, context):
        # When a test runs a grpc.aio client on a loop of its own, both loops wake for each of
        # gRPC's events. The slower one finds nothing to read, which does no harm.
        if "PollerCompletionQueue" in context["message"]:
            return
        # A real process would have written this error to its own log.
        variables = contextvars.Context()
        variables.run(CURRENT_PROCESS.set, _process_at_fault(context))
        variables.run(super().default_exception_handler, context)


@functools.cache
def service_loop():
    """Starts the loop at first use. It runs until the test process ends."""
    loop = ServiceLoop()
    threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
    return loop


def _process_at_fault(error_context):
    """The process whose callback or task failed with nobody to catch the exception, if any."""
    if "handle" in error_context:
        # uvloop reports a callback's error from within the callback's own context.
        return CURRENT_PROCESS.get()
    return getattr(error_context.get("future"), "process", None)


async def _cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
