"""Which workers a request tries when they fail, with made-up calls."""

import asyncio
import contextlib
from types import SimpleNamespace

import grpc
import pytest

from splitserve.config import Timeouts
from splitserve.router.generation import Generation
from splitserve.router.metrics import Metrics
from splitserve.router.placement import Placer
from splitserve.router.request import Model, prepare
from splitserve.router.store import Member, MemoryStore
from splitserve.rpc.calls import CallError
from splitserve.text.chat import ChatFormat
from splitserve.text.files import TextFiles
from splitserve.text.template import ChatTemplate
from splitserve.text.tokenizer import Tokenizer
from splitserve.v1.decode_pb2 import DecodeReply
from splitserve.v1.registry_pb2 import ROLE_DECODE, ReplicaInfo, ReplicaLoad
from splitserve.v1.router_pb2 import GenerateRequest


def run(checkpoints, replicas, dies, answers=1):
    """Each call makes a token, if `dies` lets it, and goes on to its end on the same terms."""
    store, tried = MemoryStore(), []
    for worker, count in replicas.items():
        for replica in range(count):
            info = ReplicaInfo(
                worker_id=worker, replica=replica, role=ROLE_DECODE, block_size=16, max_model_len=99
            )
            store.join(Member(info, ReplicaLoad()))
    model = Model(
        "m",
        Tokenizer(TextFiles.read(checkpoints["v3"])),
        ChatFormat(ChatTemplate("", {})),
        400,
        16,
        {},
    )
    job = prepare(GenerateRequest(prompt_token_ids=[5, 6], n=answers), model, 99)

    class Call:
        def __init__(self, request):
            self.worker = request.worker_id

        def cancel(self):
            pass

        async def __aiter__(self):
            tried.append(self.worker)
            for finish in (0, 2):
                await asyncio.sleep(0.001)
                if dies(self.worker, generation):
                    raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, None, None)
                yield DecodeReply(tokens=[7], finish_reason=finish)

    channels = SimpleNamespace(call=lambda _, request, kind: contextlib.nullcontext(Call(request)))
    generation = Generation(
        job,
        Placer(store, "cache-aware"),
        channels,
        Metrics("r", None),
        lambda _: asyncio.sleep(0),
        Timeouts(),
    )
    with contextlib.suppress(CallError):
        asyncio.run(generation.run())
    return generation.is_complete, tried


def test_the_replicas_of_a_lost_worker_are_not_tried_one_by_one(checkpoints):
    assert run(checkpoints, {"a": 4, "b": 1}, lambda worker, _: worker == "a") == (True, ["a", "b"])


@pytest.mark.parametrize("answers", [1, 8])
def test_a_request_that_kills_workers_reaches_three_however_many_answers_it_has(
    checkpoints, answers
):
    workers = dict.fromkeys("abcdefghijklmnopqrst", 1)
    is_complete, tried = run(checkpoints, workers, lambda _, g: g.has_begun.is_set(), answers)
    assert not is_complete and len(set(tried)) == 3
