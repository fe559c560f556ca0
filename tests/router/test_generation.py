"""Which workers a request tries when they fail, with made-up decode calls."""

import asyncio
import contextlib

import grpc
import pytest

from splitserve.config import Security, Timeouts
from splitserve.router.accounts import Accounts
from splitserve.router.generation import Generation
from splitserve.router.metrics import Metrics
from splitserve.router.placement import Placer
from splitserve.router.request import prepare
from splitserve.router.store import Member, MemoryStore
from splitserve.rpc.calls import CallError
from splitserve.rpc.security import Keyring
from splitserve.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_UNSPECIFIED
from splitserve.v1.decode_pb2 import DecodeReply
from splitserve.v1.registry_pb2 import ROLE_DECODE, ReplicaInfo, ReplicaLoad
from splitserve.v1.router_pb2 import GenerateRequest

MAX_MODEL_LEN = 99


class FakeDecodeCall:
    """Makes two tokens. Before each, it asks whether its worker dies."""

    def __init__(self, dies):
        self._dies = dies

    def cancel(self):
        pass

    async def __aiter__(self):
        for finish_reason in (FINISH_REASON_UNSPECIFIED, FINISH_REASON_LENGTH):
            await asyncio.sleep(0.001)
            if self._dies():
                raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, None, None)
            yield DecodeReply(tokens=[7], finish_reason=finish_reason)


class FakeChannels:
    def __init__(self, dies):
        self.tried_workers = []
        self._dies = dies

    @contextlib.contextmanager
    def call(self, address, request, reply_type, shared, metadata=()):
        self.tried_workers.append(request.worker_id)
        yield FakeDecodeCall(lambda: self._dies(request.worker_id))


def run_request(model, replicas_by_worker, dies, answers=1):
    """Returns whether the request finished, and the workers that it tried."""
    store = MemoryStore()
    for worker_id, replicas in replicas_by_worker.items():
        for replica in range(replicas):
            info = ReplicaInfo(
                worker_id=worker_id,
                replica=replica,
                role=ROLE_DECODE,
                block_size=model.block_size,
                max_model_len=MAX_MODEL_LEN,
            )
            store.join(Member(info, ReplicaLoad()))
    channels = FakeChannels(lambda worker_id: dies(worker_id, generation))
    generation = Generation(
        prepare(GenerateRequest(prompt_token_ids=[5, 6], n=answers), model, MAX_MODEL_LEN),
        placer=Placer(store, "cache-aware"),
        channels=channels,
        metrics=Metrics("router", accounts=Accounts(Keyring(Security()))),
        timeouts=Timeouts(reconnect=0, probe_interval=0, probe=0.1),
        send=lambda reply: asyncio.sleep(0),
    )
    with contextlib.suppress(CallError):
        asyncio.run(generation.run())
    return generation.is_complete, channels.tried_workers


def test_the_replicas_of_a_lost_worker_are_not_tried_one_by_one(model):
    def only_a_dies(worker_id, generation):
        return worker_id == "a"

    is_complete, tried = run_request(model, {"a": 4, "b": 1}, only_a_dies)
    assert is_complete
    assert tried == ["a", "b"]


@pytest.mark.parametrize("answers", [1, 8])
def test_a_request_that_kills_workers_reaches_three_however_many_answers_it_has(model, answers):
    def all_die_after_the_first_token(worker_id, generation):
        return generation.has_begun.is_set()

    workers = {f"worker-{number}": 1 for number in range(20)}
    is_complete, tried = run_request(model, workers, all_die_after_the_first_token, answers)
    assert not is_complete
    assert len(set(tried)) == 3
