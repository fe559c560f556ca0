"""The real services, each wrapped so that a test can do to it what it would to a process.

A service is started, and runs until it is killed, has drained or fails. Starting it again gives it
a new life at the same address. Its public methods are for the test's threads, and block until done.
On the services' own loop, await `start_on_loop` and `kill_on_loop` in place of `start` and `kill`.
"""

import asyncio
import contextlib
import re
import secrets
from dataclasses import replace
from functools import partial

from splitserve.gateway.app import run_gateway
from splitserve.kvcache.spec import FULL, CacheSpec, EntrySpec
from splitserve.router.serve import run_router
from splitserve.rpc.lifecycle import InProcessSupervisor
from splitserve.rpc.signature import PROTOCOL_VERSION
from splitserve.worker.drain import LoneDrain
from splitserve.worker.replica import LoadedReplica
from splitserve.worker.run import run_worker
from tests.support.checkpoints import VOCABULARY
from tests.support.client import wait_for
from tests.support.harness.executor import TRANSPORT, CrashError, MadeUpExecutor, flip_a_bit
from tests.support.harness.loop import Process, service_loop
from tests.support.harness.network import RELAY_HOST, SERVICE_HOST, Interface

ENTRY = EntrySpec("made_up", layers=[0], dtype="float32", entry_bytes=8)


class InProcessService:
    def __init__(self, name):
        self.name = name
        # The exception with which the service stopped by itself after it was ready, if any.
        self.failure = None
        self._loop = service_loop()
        self._interface = self._loop.call(Interface)
        self._log = []
        self._process = None

    @property
    def is_running(self):
        return not self._process.main.done()

    @property
    def output(self):
        """The log lines of all its lives."""
        return "".join(self._log)

    def take_output(self):
        """Returns the log lines so far, and forgets them."""
        output = self.output
        self._log.clear()
        return output

    def expect(self, pattern):
        return wait_for(lambda: re.search(pattern, self.output))

    def start(self):
        """Ends any earlier life. Returns once the service is ready, or raises why it is not."""
        self._loop.run(self.start_on_loop())

    def kill(self):
        """Has the effect of SIGKILL: peers see their connections drop, and nothing is logged."""
        self._loop.run(self.kill_on_loop())

    def terminate(self):
        """Has the effect of SIGTERM, which begins a drain."""
        self._loop.call(self._supervisor.wind_down)

    def interrupt(self):
        """Has the effect of SIGINT on a service that has something to save first."""
        self._loop.call(self._supervisor.hurry)

    def hung(self):
        """Stops the service's Python for a `with` block. gRPC's own threads still answer pings."""
        return self._during(self._process.suspend, self._process.resume)

    @contextlib.contextmanager
    def frozen(self):
        """Has the effect of SIGSTOP for a `with` block: not even pings are answered."""
        with self.hung(), self._switched_on(self._interface.set_paused):
            yield

    def disconnected(self):
        """Drops and refuses the service's connections for a `with` block, while it runs on."""
        return self._switched_on(self._interface.set_cut)

    def close(self):
        if self._process:
            self.kill()
        self._loop.run(self._interface.close())

    async def start_on_loop(self):
        # A service that ended by itself may have left tasks behind, as a process cannot.
        if self._process:
            await self.kill_on_loop()
        self._interface.set_paused(False)
        self._interface.set_cut(False)
        self._supervisor = InProcessSupervisor()
        main_routine = self._serve(self._supervisor)
        self._process = Process(self.name, self._log, self._interface, main_routine)
        main = self._process.main
        await asyncio.wait([main, self._supervisor.address], return_when=asyncio.FIRST_COMPLETED)
        if main.done():
            main.result()
        main.add_done_callback(self._note_failure)

    async def kill_on_loop(self):
        self._interface.set_cut(True)
        await self._process.kill()

    async def _serve(self, supervisor):
        raise NotImplementedError

    def _note_failure(self, main):
        if not main.cancelled():
            self.failure = self.failure or main.exception()

    @contextlib.contextmanager
    def _during(self, begin, end):
        self._loop.call(begin)
        try:
            yield
        finally:
            self._loop.call(end)

    def _switched_on(self, switch):
        return self._during(partial(switch, True), partial(switch, False))


class Gateway(InProcessService):
    """Clients reach it with no relay in between, so that it feels their own socket buffers."""

    def __init__(self, config):
        super().__init__("gateway")
        self._config = config

    @property
    def url(self):
        return self._supervisor.address.result()

    async def _serve(self, supervisor):
        await run_gateway(self._config, supervisor)

    async def start_on_loop(self):
        await super().start_on_loop()
        # A restart takes the port that the first start picked.
        self._config = replace(self._config, port=int(self.url.rpartition(":")[2]))


class Router(InProcessService):
    def __init__(self, config):
        super().__init__("router")
        self.address = self._interface.address
        self.port = self._interface.port
        self._config = replace(config, host=SERVICE_HOST, grpc_port=self.port)

    async def _serve(self, supervisor):
        await run_router(self._config, supervisor)


class Worker(InProcessService):
    def __init__(self, config, routers, text, shared, weights):
        super().__init__(config.role)
        # A test may change these before a restart.
        self.weights = weights
        self.address = self._interface.address
        self._config = replace(
            config,
            host=SERVICE_HOST,
            grpc_port=self._interface.port,
            routers=tuple(router.address for router in routers),
        )
        self._text = text
        self._shared = shared
        # Each life has a new id and a new executor, with an empty cache.
        self.id = None
        self.executor = None
        self.damage = None

    def holding_steps(self):
        """No step finishes during a `with` block."""
        gate = self.executor.steps_may_run
        return self._during(gate.clear, gate.set)

    def holding_reads(self):
        """This worker's reads of blocks land only at the end of a `with` block."""
        gate = self.executor.reads_may_land
        return self._during(gate.clear, gate.set)

    def holding_saves(self):
        """Its copies to a tier are made only at the end of a `with` block."""
        gate = self.executor.saves_may_end
        return self._during(gate.clear, gate.set)

    @contextlib.contextmanager
    def frozen(self):
        """Reads of its blocks wait too, as they do over TCP, and land when it wakes."""
        gate = self.executor.is_awake
        with super().frozen(), self._during(gate.clear, gate.set):
            yield

    @contextlib.contextmanager
    def corrupting_reads(self, damage=flip_a_bit):
        """`damage` changes the blocks of each of this worker's reads, in place, on their way."""
        self.damage = damage
        try:
            yield
        finally:
            self.damage = None

    async def _serve(self, supervisor):
        self.id = f"{self.name}-{secrets.token_hex(4)}"
        try:
            with contextlib.suppress(CrashError):
                await run_worker(self._config, supervisor, self._load_replica)
        finally:
            self._shared.executors.pop(self.id, None)

    def _damage_if_told(self, blocks):
        if self.damage:
            self.damage(blocks)

    async def _load_replica(self, config, supervisor):
        engine = config.engine
        block_count = engine.kv_cache_tokens // engine.block_size
        self.executor = MadeUpExecutor(
            self.id, block_count, engine.block_size, self._shared, self.weights
        )
        self.executor.on_the_way = self._damage_if_told
        self._shared.executors[self.id] = self.executor
        return made_up_replica(self.id, engine, self.executor, self.weights, self._text)


def made_up_replica(worker_id, engine, executor, weights, text):
    return LoadedReplica(
        worker_id=worker_id,
        advertised_host=RELAY_HOST,
        model_name="tiny",
        fingerprint=weights.fingerprint,
        text=text,
        vocab_size=VOCABULARY,
        context_length=engine.max_model_len or engine.kv_cache_tokens,
        signature={
            "protocol": PROTOCOL_VERSION,
            "block_size": str(engine.block_size),
            "kv_cache_dtype": ENTRY.dtype,
            "weights": str(weights.seed),
        },
        engine_config=engine,
        cache=CacheSpec.of([ENTRY], engine.block_size, layer_count=1),
        blocks={FULL: len(executor.pool)},
        executor=executor,
        drain=LoneDrain(),
        kernels="made-up",
        transport=TRANSPORT,
        ranks=[],
    )
