"""A cluster put together from single services, any of which a test may kill, freeze or restart."""

import contextlib
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import grpc
import pytest
import redis

from splitserve.rpc.messages import to_json
from splitserve.v1.router_pb2 import StatusRequest
from splitserve.v1.router_pb2_grpc import RouterStub
from tests.support.cluster import Client, Faults, Service, wait_for

TRACE = Path(__file__).parents[3] / "shared/data/traces/conversation_trace.jsonl"
WORKER_FLAGS = [
    "--dtype=float32",
    "--kv-cache-tokens=4096",
    "--threads=1",
    "--max-num-batched-tokens=128",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class RedisServer:
    def __init__(self):
        if not shutil.which("redis-server"):
            pytest.skip("needs redis-server")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        self.process = subprocess.Popen(["redis-server", *flags], stdout=subprocess.DEVNULL)
        wait_for(listens)

    def close(self):
        self.process.kill()
        self.process.wait()


class Site(contextlib.ExitStack, Client, Faults):
    def __init__(self, folder, model, routers=1, router_flags=(), worker_flags=()):
        contextlib.ExitStack.__init__(self)
        Faults.__init__(self, folder)
        self.folder, self.model, self.all_services = folder, model, []
        self.router_flags, self.worker_flags = router_flags, worker_flags
        self.addresses = [f"127.0.0.1:{free_port()}" for _ in range(routers)]
        self.routers = [self.router(index) for index in range(routers)]
        self.gateway = self.start("gateway", "--port=0", "--router", ",".join(self.addresses))
        Client.__init__(self, self.gateway.address, model)

    def start(self, *arguments, env=None):
        service = Service(self.folder, *arguments, env=self.fault_env | (env or {}))
        self.all_services.append(self.enter_context(service))
        return service

    def router(self, index):
        port = self.addresses[index].rpartition(":")[2]
        router = self.start("router", f"--grpc-port={port}", *self.router_flags)
        assert router.address
        return router

    def worker(self, role, *flags, model=None, routers=None, env=None):
        joins = ",".join(routers or self.addresses)
        flags = [*WORKER_FLAGS, *self.worker_flags, *flags]
        return self.start(role, model or self.model, "--router", joins, *flags, env=env)

    def add_workers(self, *roles, **options):
        workers = [self.worker(role, **options) for role in roles]
        for worker in workers:
            worker.id = worker.expect(r"Ready at \S+ \((\S+):")[1]
            wait_for(lambda id=worker.id: self.state(id) == "ready")
        return workers

    def state(self, worker_id):
        return next(
            (w["state"] for w in self.status().get("workers", []) if w["id"] == worker_id), None
        )

    def status_of(self, router):
        with grpc.insecure_channel(self.addresses[router]) as channel:
            return to_json(RouterStub(channel).Status(StatusRequest(), timeout=10))

    def busy_decode(self, workers):
        busy = wait_for(lambda: [w["id"] for w in self.workers("decode") if w["booked_requests"]])
        return next(worker for worker in workers if worker.id == busy[0])
