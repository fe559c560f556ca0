"""Runs requests in rounds. In each, one service of every role fails while it has requests.

A round ends when all its requests have, and the cluster is whole and idle again. A spare therefore
always exists, and no request meets enough faults to be given up, so any error is a fault of the
product. The seed fixes the requests and each round's faults, but not how they interleave.
"""

import asyncio
import contextlib
import random
import re
import time
from collections import Counter
from dataclasses import dataclass, field

from splitserve.client import AsyncClient, Error
from tests.support.chaos.clients import Clients, LostError
from tests.support.chaos.faults import FAULTS, damage_blocks, kill, restart
from tests.support.chaos.requests import Outcome, find_error, make_requests
from tests.support.harness.loop import service_loop

# This share of a round's requests is open at a time.
_OPEN_SHARE = 0.3
_DAMAGED_SHARE = 0.05
_POLL_SECONDS = 0.005
_STATUS_SECONDS = 0.05
# A round or a recovery that takes this long has hung, however busy the machine is.
_HUNG_SECONDS = 180
# A run goes on for at most this many more rounds, to see effects that it has not seen yet.
_EXTRA_ROUNDS = 10

ROLES = ("gateway", "router", "prefill", "decode")
EFFECTS = (
    "handed off",
    "pulled from another worker",
    "loaded from a tier",
    "moved by a router or the gateway",
    "resumed by a gRPC client",
    "cancelled by the client",
    "logged as cancelled by a router",
    "damaged on the way",
    "recomputed after a wrong checksum",
    "recomputed after a lost lease",
)


@dataclass
class Report:
    sent: int = 0
    sent_over_http: int = 0
    finished: int = 0
    lost: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    # These two count, by role and fault, the strikes and the requests that their victims had.
    strikes: Counter = field(default_factory=Counter)
    caught: Counter = field(default_factory=Counter)
    effects: Counter = field(default_factory=Counter)
    cpu_seconds: float = 0

    def __str__(self):
        lines = [
            f"{self.sent:,} requests ({self.sent_over_http:,} over HTTP): {self.finished:,} "
            f"finished, {len(self.lost)} lost, {len(self.wrong)} wrong; "
            f"{1000 * self.cpu_seconds / max(1, self.sent):.1f} ms of CPU each",
            *(
                f"  {role} {fault}: {count} times, with {self.caught[role, fault]:,} requests"
                for (role, fault), count in sorted(self.strikes.items())
            ),
            *(f"  {effect}: {self.effects[effect]:,}" for effect in EFFECTS),
            *(self.lost + self.wrong)[:20],
        ]
        return "\n".join(lines)


def run_chaos(harness, workers, *, requests, round_size, seed):
    """Sends at least this many requests, and stops early only at the end of a round that failed."""

    async def run():
        async with contextlib.aclosing(_Run(harness, workers, seed)) as chaos:
            return await chaos.run(requests, round_size)

    return service_loop().run(run(), seconds=None)


class _Run:
    def __init__(self, harness, workers, seed):
        self._harness = harness
        self._workers = workers
        self._services = [harness.gateway, *harness.routers, *workers]
        self._clients = Clients(harness)
        self._requests = make_requests(seed)
        self._plans = _plan_rounds(random.Random(f"faults {seed}"))
        # What draws from this depends on timing, so it must not disturb the two streams above.
        self._details = random.Random(f"details {seed}")
        self._report = Report()
        self._waiting_faults = 0

    async def aclose(self):
        await self._clients.close()

    async def run(self, requests, round_size):
        report = self._report
        began = time.process_time()
        extra_rounds = 0
        with contextlib.ExitStack() as stack:
            for worker in self._workers:
                stack.enter_context(worker.corrupting_reads(self._damage_some))
            while extra_rounds < _EXTRA_ROUNDS and not (report.lost or report.wrong):
                if report.sent >= requests and len(report.strikes) == len(ROLES) * len(FAULTS):
                    if all(report.effects[name] for name in EFFECTS):
                        break
                    extra_rounds += 1
                await self._run_round(round_size)
        report.cpu_seconds = time.process_time() - began
        return report

    async def _run_round(self, size):
        plan = next(self._plans)
        start = self._report.sent
        self._waiting_faults = len(plan)
        self._clients.may_lose_gateway = plan["gateway"][0] in (kill, restart)
        # After a time-out, the report names the requests that never ended.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HUNG_SECONDS), asyncio.TaskGroup() as tasks:
                for role, (fault, moment) in plan.items():
                    tasks.create_task(self._strike(role, fault, start + moment * size))
                for _ in range(round(size * _OPEN_SHARE)):
                    tasks.create_task(self._keep_sending(until=start + size))
        if self._clients.may_lose_gateway:
            await self._clients.forget_gateway_connections()
        for router in self._harness.routers:
            await self._wait_until_whole_and_idle(router)
        self._read_logs()

    async def _keep_sending(self, until):
        report = self._report
        while report.sent < until or self._waiting_faults:
            request = next(self._requests)
            report.sent += 1
            if request.uses_http:
                report.sent_over_http += 1
            outcome = Outcome()
            try:
                await self._clients.send(request, outcome)
            except LostError as error:
                report.lost.append(f"{request.id} was lost: {error}")
            except asyncio.CancelledError:
                report.lost.append(f"{request.id} never ended")
                raise
            else:
                self._judge(request, outcome)

    def _judge(self, request, outcome):
        report = self._report
        if error := find_error(request, outcome, self._harness.tokenizer):
            report.wrong.append(f"{request.id} is wrong: {error}")
        if outcome.usage:
            report.finished += 1
            hits = outcome.trace["hits"]
            effects = {
                "handed off": outcome.trace["transferred_tokens"],
                "pulled from another worker": hits["peer"],
                "loaded from a tier": hits["host"] + hits["disk"],
                "moved by a router or the gateway": outcome.trace["failovers"] > outcome.resumes,
                "resumed by a gRPC client": outcome.resumes,
            }
            report.effects.update(name for name, happened in effects.items() if happened)
        elif request.cancel_after is None:
            report.lost.append(f"{request.id} was lost: its stream stopped short, with no error")
        else:
            report.effects["cancelled by the client"] += 1

    def _damage_some(self, blocks):
        if self._details.random() < _DAMAGED_SHARE:
            damage_blocks(blocks, self._details)
            self._report.effects["damaged on the way"] += 1

    async def _strike(self, role, fault, sent_by_then):
        services = [service for service in self._services if service.name == role]
        while self._report.sent < sent_by_then or not any(map(self._load, services)):
            await asyncio.sleep(_POLL_SECONDS)
        victim = self._details.choice([service for service in services if self._load(service)])
        self._waiting_faults -= 1
        self._report.strikes[role, fault.__name__] += 1
        self._report.caught[role, fault.__name__] += self._load(victim)
        await fault(victim, self._details)

    def _load(self, service):
        """The requests that a service is working on at this instant, or at least some of them."""
        if service in self._workers:
            return service.executor.sequences_in_step
        return self._clients.open_calls[service]

    async def _wait_until_whole_and_idle(self, router):
        """A worker that does not come back, or a request or block that leaks, fails the run."""
        deadline = time.monotonic() + _HUNG_SECONDS
        ready_ids = {worker.id for worker in self._workers}
        status = None
        async with AsyncClient(router.address) as client:
            while not (status and _is_whole_and_idle(status, ready_ids)):
                assert time.monotonic() < deadline, f"The cluster did not recover: {status}"
                await asyncio.sleep(_STATUS_SECONDS)
                with contextlib.suppress(Error):
                    status = await client.status()

    def _read_logs(self):
        """Takes the round's lines out of the logs, which would otherwise grow for the whole run."""
        output = "".join(service.take_output() for service in self._services)
        assert "Traceback" not in output, output[output.index("Traceback") - 200 :][:5000]
        # A gRPC client resumes even a stream that its router has given up, but the router logs it.
        self._report.lost += re.findall(r".*outcome=failed.*failovers=[1-9].*", output)
        effects = self._report.effects
        wrong_checksums = output.count("checksum does not match")
        effects["logged as cancelled by a router"] += output.count("outcome=cancelled")
        effects["recomputed after a wrong checksum"] += wrong_checksums
        effects["recomputed after a lost lease"] += (
            output.count("is computed here") - wrong_checksums
        )


def _plan_rounds(source):
    """Yields each role's fault, and the share of the round's requests that is sent before it.

    Each role meets every fault once before it meets any again. The first time through, all roles
    meet the same fault together, so that a short run waits out only one long freeze.
    """
    orders = dict.fromkeys(ROLES, FAULTS)
    while True:
        for turn in range(len(FAULTS)):
            yield {role: (orders[role][turn], source.uniform(_OPEN_SHARE, 0.8)) for role in ROLES}
        orders = {role: source.sample(FAULTS, len(FAULTS)) for role in ROLES}


def _is_whole_and_idle(status, worker_ids):
    def is_idle(worker):
        blocks = worker.kv_blocks
        loads = (worker.running, worker.waiting, worker.booked_requests, worker.booked_tokens)
        return not any(loads) and blocks.free + blocks.cached == blocks.total

    ready = {worker.id for worker in status.workers if worker.state == "ready" and is_idle(worker)}
    return ready == worker_ids and not status.requests.running
