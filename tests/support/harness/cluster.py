"""Puts in-process services together into a cluster."""

import contextlib
import re
from dataclasses import replace

from tokenizers import Tokenizer

from splitserve.config import (
    EngineConfig,
    GatewayConfig,
    HttpConfig,
    LatencyTargets,
    LogConfig,
    RouterConfig,
    RoutingConfig,
    RuntimeConfig,
    Security,
    Timeouts,
    WorkerConfig,
)
from tests.support.client import FIRST_SCRIPT_SEED, Client, wait_for
from tests.support.harness import model
from tests.support.harness.executor import SharedState
from tests.support.harness.logs import capturing_logs
from tests.support.harness.network import routing_through_relays
from tests.support.harness.services import Gateway, Router, Worker
from tests.support.harness.text import text_files

# The limits on a peer's silence keep their usual values, so that a busy machine does not pass for
# a fault. A test that waits for one of them shortens it.
SHORT_TIMEOUTS = Timeouts(
    probe_interval=0.1, router_discovery=0.2, drain_notice=0.3, handover_quiet=0.5, stuck_read=0.5
)

_SLOW_STEP_SECONDS = 0.008
_ENGINE = EngineConfig(kv_cache_tokens=4096, max_num_batched_tokens=128)
_ROUTING = RoutingConfig()
# Under `auto`, whether a prompt is handed off would depend on timing.
_RUNTIME = RuntimeConfig(local_prefill_tokens=16)
_PLAIN_HTTP = HttpConfig()
_PLAIN_LOGS = LogConfig()
_NO_KEYS = Security()
_NO_TARGETS = LatencyTargets()


class Harness(Client):
    """Routers and a gateway, to which a test adds workers. It is also a client of the gateway.

    `routers` is their number, or a `RoutingConfig` for each. Further keywords are fields of
    `EngineConfig`. Leaving the `with` block stops every service, and fails if one of them has
    failed or logged a traceback.
    """

    # Logprobs travel as float32.
    tolerance = 1e-5

    def __init__(
        self,
        *,
        routers=1,
        routing=_ROUTING,
        runtime=_RUNTIME,
        timeouts=SHORT_TIMEOUTS,
        text=None,
        targets=_NO_TARGETS,
        security=_NO_KEYS,
        gateway_security=None,
        http=_PLAIN_HTTP,
        logs=_PLAIN_LOGS,
        **engine_fields,
    ):
        self.shared = SharedState()
        self._text = text or text_files()
        self.tokenizer = Tokenizer.from_str(self._text.tokenizer_json)
        engine = replace(_ENGINE, **engine_fields)
        common = {"targets": targets, "security": security, "logs": logs, "timeouts": timeouts}
        self._worker_config = WorkerConfig(engine=engine, runtime=runtime, **common)
        self._services = []
        with contextlib.ExitStack() as self._stack:
            self._stack.enter_context(capturing_logs())
            self._stack.enter_context(routing_through_relays())
            routings = [routing] * routers if isinstance(routers, int) else routers
            self.routers = [
                self._start(Router(RouterConfig(routing=each, **common))) for each in routings
            ]
            addresses = tuple(self.router_addresses)
            gateway_config = GatewayConfig(
                routers=addresses,
                port=0,
                http=http,
                security=gateway_security or security,
                logs=logs,
                timeouts=timeouts,
            )
            self.gateway = self._start(Gateway(gateway_config))
            super().__init__(self.gateway.url)
            self.http.headers.update(security.metadata)
            self._stack.callback(self.http.close)
            # Everything has started, so from here on it is `__exit__` that stops it.
            self._stack = self._stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()
        for service in self._services:
            if service.failure:
                raise service.failure
        assert "Traceback" not in self.output, self.output

    @property
    def router_addresses(self):
        return [router.address for router in self.routers]

    @property
    def router(self):
        """The gRPC address for clients, as `Cluster` has it."""
        return self.routers[0].address

    @property
    def output(self):
        """The log lines of all the services, including those that have ended."""
        return "".join(service.output for service in self._services)

    def start_worker(self, role, routers=None, weights=model.WEIGHTS, tiers=None, **engine_fields):
        """Returns once a router has admitted the worker. By default it joins every router."""
        engine = replace(self._worker_config.engine, **engine_fields)
        config = replace(self._worker_config, role=role, engine=engine)
        if tiers:
            config = replace(config, runtime=replace(config.runtime, tiers=tiers))
        routers = routers or self.routers
        return self._start(Worker(config, routers, self._text, self.shared, weights))

    def add_worker(self, role, *arguments, **options):
        """Starts a worker, and returns once the gateway shows it as ready."""
        worker = self.start_worker(role, *arguments, **options)
        self.wait_until_ready(worker)
        return worker

    def add_workers(self, *roles, **options):
        return [self.add_worker(role, **options) for role in roles]

    def wait_until_ready(self, worker):
        wait_for(lambda: self.state(worker.id) == "ready")

    def expect(self, pattern):
        return wait_for(lambda: re.search(pattern, self.output))

    @contextlib.contextmanager
    def slow_steps(self):
        """Makes answers slow enough, during a `with` block, for a test to disturb one."""
        self.shared.step_seconds = _SLOW_STEP_SECONDS
        try:
            yield
        finally:
            self.shared.step_seconds = 0

    def script(self, tokens):
        """Returns a seed with which the model says these tokens, wherever they are allowed."""
        seed = FIRST_SCRIPT_SEED + len(self.shared.scripts)
        self.shared.scripts[seed] = list(tokens)
        return seed

    def answer_logprobs(self, prompt, answer, weights=model.WEIGHTS):
        return model.answer_logprobs(prompt, answer, weights)

    def _start(self, service):
        self._services.append(service)
        self._stack.callback(service.close)
        service.start()
        return service
