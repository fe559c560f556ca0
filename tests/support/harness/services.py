"""The real services, each wrapped so that a test can do to it what it would to a process.

A service is started, and runs until it is killed, has drained or fails. Starting it again gives it
a new life at the same address. Its public methods are for the test's threads, and block until done.
"""

import asyncio
import contextlib
import re
import secrets
from dataclasses import replace
from functools import partial

from splitserve.gateway.app import run_gateway
from splitserve.kvcache.spec import FULL, CacheSpec
from splitserve.router.serve import run_router
from splitserve.rpc.lifecycle import InProcessSupervisor
from splitserve.rpc.signature import PROTOCOL_VERSION
from splitserve.worker.drain import LoneDrain
from splitserve.worker.replica import LoadedReplica
from splitserve.worker.run import run_worker
from tests.support.checkpoints import VOCABULARY
from tests.support.client import wait_for
from tests.support.harness.executor import TRANSPORT, CrashError, MadeUpExecutor
from tests.support.harness.loop import Process, service_loop
from tests.support.harness.relay import RELAY_HOST, SERVICE_HOST, Relay


class InProcessService:
    def __init__(self, name):
        self.name = name
        # The exception with which the service stopped by itself after it was ready, if any.
        self.failure = None
        self._loop = service_loop()
        self._log = []
        self._relays = []
        self._process = None

    @property
    def is_running(self):
        return not self._process.main.done()

    @property
    def output(self):
        """The log lines of all its lives."""
        return "".join(self._log)

    def expect(self, pattern):
        return wait_for(lambda: re.search(pattern, self.output))

    def start(self):
        """Ends any earlier life. Returns once the service is ready, or raises why it is not."""
        self._loop.run(self._start())

    def kill(self):
        """Has the effect of SIGKILL: peers see their connections drop, and nothing is logged."""
        self._loop.run(self._kill())

    def terminate(self):
        """Has the effect of SIGTERM, which begins a drain."""
        self._loop.call(self._supervisor.wind_down)

    def hung(self):
        """Stops the service's Python for a `with` block. gRPC's own threads still answer pings."""
        return self._during(self._process.suspend, self._process.resume)

    @contextlib.contextmanager
    def frozen(self):
        """Has the effect of SIGSTOP for a `with` block: not even pings are answered."""
        with self.hung(), self._on_relays(Relay.pause):
            yield

    def disconnected(self):
        """Drops and refuses the service's connections for a `with` block, while it runs on."""
        return self._on_relays(Relay.cut)

    def close(self):
        if self._process:
            self.kill()
        for relay in self._relays:
            self._loop.run(relay.close())

    async def _serve(self, supervisor):
        raise NotImplementedError

    def _add_relay(self, target=None):
        relay = Relay()
        self._loop.run(relay.listen(target))
        self._relays.append(relay)
        return relay

    async def _start(self):
        # A service that ended by itself may have left tasks behind, as a process cannot.
        if self._process:
            await self._kill()
        for relay in self._relays:
            relay.resume()
        self._supervisor = InProcessSupervisor()
        self._process = Process(self.name, self._log, self._serve(self._supervisor))
        main = self._process.main
        await asyncio.wait([main, self._supervisor.address], return_when=asyncio.FIRST_COMPLETED)
        if main.done():
            main.result()
        main.add_done_callback(self._note_failure)

    def _note_failure(self, main):
        if not main.cancelled():
            self.failure = self.failure or main.exception()

    async def _kill(self):
        for relay in self._relays:
            relay.cut()
        await self._process.kill()

    @contextlib.contextmanager
    def _during(self, begin, end):
        self._loop.call(begin)
        try:
            yield
        finally:
            self._loop.call(end)

    @contextlib.contextmanager
    def _on_relays(self, fault):
        with contextlib.ExitStack() as stack:
            for relay in self._relays:
                stack.enter_context(self._during(partial(fault, relay), relay.resume))
            yield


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

    async def _start(self):
        await super()._start()
        # A restart takes the port that the first start picked.
        self._config = replace(self._config, port=int(self.url.rpartition(":")[2]))


class Router(InProcessService):
    def __init__(self, config):
        super().__init__("router")
        relay = self._add_relay()
        self.address = relay.address
        self.port = relay.port
        self._config = replace(config, host=SERVICE_HOST, grpc_port=relay.port)

    async def _serve(self, supervisor):
        await run_router(self._config, supervisor)


class Worker(InProcessService):
    """Its relays carry the calls to it and its reports to routers. They do not carry the leases
    that it takes from others, so prefill sees a frozen decode worker as only hung.
    """

    def __init__(self, config, routers, text, shared, weights):
        super().__init__(config.role)
        # A test may change these before a restart.
        self.weights = weights
        relay = self._add_relay()
        self.address = relay.address
        links = [self._add_relay((RELAY_HOST, router.port)) for router in routers]
        self._config = replace(
            config,
            host=SERVICE_HOST,
            grpc_port=relay.port,
            routers=tuple(link.address for link in links),
        )
        self._text = text
        self._shared = shared
        # Each life has a new id and a new executor, with an empty cache.
        self.id = None
        self.executor = None

    def holding_steps(self):
        """No step finishes during a `with` block."""
        gate = self.executor.steps_may_run
        return self._during(gate.clear, gate.set)

    def holding_reads(self):
        """This worker's reads of blocks land only at the end of a `with` block."""
        gate = self.executor.reads_may_land
        return self._during(gate.clear, gate.set)

    @contextlib.contextmanager
    def corrupting_reads(self):
        """One bit of each of this worker's reads is flipped on the way."""
        self.executor.corrupts_reads = True
        try:
            yield
        finally:
            self.executor.corrupts_reads = False

    async def _serve(self, supervisor):
        self.id = f"{self.name}-{secrets.token_hex(4)}"
        try:
            with contextlib.suppress(CrashError):
                await run_worker(self._config, supervisor, self._load_replica)
        finally:
            self._shared.pools.pop(self.id, None)

    async def _load_replica(self, config, supervisor):
        engine = config.engine
        block_count = engine.kv_cache_tokens // engine.block_size
        self.executor = MadeUpExecutor(
            self.id, block_count, engine.block_size, self._shared, self.weights
        )
        self._shared.pools[self.id] = self.executor.pool
        return LoadedReplica(
            worker_id=self.id,
            advertised_host=RELAY_HOST,
            model_name="tiny",
            fingerprint=self.weights.fingerprint,
            text=self._text,
            vocab_size=VOCABULARY,
            context_length=engine.max_model_len or engine.kv_cache_tokens,
            signature={
                "protocol": PROTOCOL_VERSION,
                "block_size": str(engine.block_size),
                "weights": str(self.weights.seed),
            },
            engine_config=engine,
            cache=CacheSpec.of([], engine.block_size, layer_count=1),
            blocks={FULL: block_count},
            executor=self.executor,
            drain=LoneDrain(),
            kernels="made-up",
            transport=TRANSPORT,
            ranks=[],
        )
