"""A real cluster whose services are started one by one, so that a test can kill or freeze any."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess

import pytest
import redis

from tests.support.client import wait_for
from tests.support.cluster import Faults, RealModelClient, Service
from tests.support.shared_data import SHARED_DATA

TRACE = SHARED_DATA / "traces/conversation_trace.jsonl"

_WORKER_FLAGS = [
    "--dtype=float32",
    "--kv-cache-tokens=4096",
    "--threads=1",
    "--max-num-batched-tokens=128",
]


# The kernel gives no port below 32,768 to a socket that asks for any, so nothing takes one of these
# while its service restarts. Each of pytest's processes has its own thousand.
_FIRST_PORT = 20_000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw11")[2:]) % 12)
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 1000))


def free_port():
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class RedisServer:
    """A Redis of the test's own. After `close`, `start` brings it back empty at the same port."""

    def __init__(self):
        if not shutil.which("redis-server"):
            pytest.skip("needs redis-server")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        # A replica would otherwise write its primary's data to the working directory.
        flags += ["--repl-diskless-load", "swapdb"]
        self.process = subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL)
        wait_for(self._is_listening)

    def close(self):
        self.process.kill()
        self.process.wait()

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class WorkerProcess(Service):
    @property
    def id(self):
        return self.expect(r"Ready at \S+ \((\S+):")[1]


class Site(contextlib.ExitStack, RealModelClient, Faults):
    """Starts with routers and a gateway. Leaving the `with` block stops every service."""

    def __init__(self, folder, model, routers=1, router_flags=(), worker_flags=()):
        contextlib.ExitStack.__init__(self)
        Faults.__init__(self, folder)
        self._folder = folder
        self._router_flags = router_flags
        self._worker_flags = worker_flags
        self._services = []
        self.router_addresses = [f"127.0.0.1:{free_port()}" for _ in range(routers)]
        self.routers = [self.start_router(index) for index in range(routers)]
        self.gateway = self._start(
            Service, "gateway", "--port=0", "--router", ",".join(self.router_addresses)
        )
        RealModelClient.__init__(self, self.gateway.address, model)

    @property
    def output(self):
        """What all the services have written, including those that have ended."""
        return "".join(service.output for service in self._services)

    def start_router(self, index):
        port = self.router_addresses[index].rpartition(":")[2]
        router = self._start(Service, "router", f"--grpc-port={port}", *self._router_flags)
        router.expect("Ready at")
        return router

    def start_worker(self, role, *flags, model=None, routers=None, env=None):
        """Starts a worker and does not wait for it. By default it joins every router."""
        arguments = [role, model or self.model]
        arguments += ["--router", ",".join(routers or self.router_addresses)]
        arguments += [*_WORKER_FLAGS, *self._worker_flags, *flags]
        return self._start(WorkerProcess, *arguments, env=env)

    def add_workers(self, *roles, **options):
        """Starts a worker for each role, and waits until all are ready."""
        workers = [self.start_worker(role, **options) for role in roles]
        for worker in workers:
            self.wait_until_ready(worker)
        return workers

    def wait_until_ready(self, worker):
        worker_id = worker.id
        wait_for(lambda: self.state(worker_id) == "ready")

    @contextlib.contextmanager
    def hung(self, service):
        """Blocks a service's event loop. gRPC's own threads still answer pings."""
        with self.fault("hang-main-thread"):
            service.process.send_signal(signal.SIGUSR1)
            yield

    def _start(self, kind, *arguments, env=None):
        service = kind(self._folder, *arguments, env=self.fault_env | (env or {}))
        self._services.append(self.enter_context(service))
        return service
