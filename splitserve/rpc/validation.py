"""The ranges of request fields. Routers check them for clients, and workers for themselves."""

from collections.abc import Collection
from typing import Any

import grpc

from splitserve.errors import InvalidRequestError
from splitserve.rpc import limits
from splitserve.rpc.signature import first_difference
from splitserve.v1.decode_pb2 import Sampling
from splitserve.v1.prefill_pb2 import HandoffRequest
from splitserve.v1.registry_pb2 import ReplicaInfo


def check_range(name: str, value: float, least: float, most: float) -> None:
    # The test is written so that NaN fails it too.
    if not least <= value <= most:
        raise InvalidRequestError(f"{name} must be from {least} to {most}, not {value}.")


def check_token_ids(tokens: Collection[int], vocab_size: int, name: str) -> None:
    if tokens:
        for token in (min(tokens), max(tokens)):
            check_range(f"A token id in {name}", token, 0, vocab_size - 1)


def check_sampling(sampling: Sampling, vocab_size: int) -> None:
    """Checks all but `max_tokens` and `min_tokens`, whose ranges depend on the answer."""
    check_range("temperature", sampling.temperature, 0, 100)
    check_range("top_p", sampling.top_p, 0, 1)
    check_range("min_p", sampling.min_p, 0, 1)
    check_range("presence_penalty", sampling.presence_penalty, -2, 2)
    check_range("frequency_penalty", sampling.frequency_penalty, -2, 2)
    check_range("repetition_penalty", sampling.repetition_penalty, 0.01, 100)
    check_range("logprobs", sampling.logprobs, 0, limits.LOGPROBS.most)
    check_token_ids(sampling.stop_tokens, vocab_size, "stop_token_ids")
    check_token_ids(sampling.logit_bias, vocab_size, "logit_bias")
    for bias in sampling.logit_bias.values():
        check_range("A value in logit_bias", bias, -100, 100)
    if sampling.min_tokens and len(set(sampling.stop_tokens)) == vocab_size:
        raise InvalidRequestError("min_tokens cannot be met when every token is a stop token.")


def check_fits(replica: ReplicaInfo, prompt: Collection[int], max_tokens: int) -> None:
    check_room(replica, prompt, max_tokens)
    check_token_ids(prompt, replica.vocab_size, "prompt")


def check_room(replica: ReplicaInfo, prompt: Collection[int], max_tokens: int) -> None:
    """Refuses a sequence that could never get its blocks, and would hold up all behind it."""
    if not prompt or len(prompt) + max_tokens > replica.max_model_len:
        raise InvalidRequestError(
            f"{len(prompt)} tokens and {max_tokens} more do not fit this worker, which takes "
            f"1 to {replica.max_model_len}."
        )


async def check_identity(
    replica: ReplicaInfo, worker_id: str, context: grpc.aio.ServicerContext[Any, Any]
) -> None:
    """Ends a call that was meant for an earlier worker at this address."""
    if worker_id != replica.worker_id:
        message = f"This is {replica.worker_id}, not {worker_id[:100]}."
        await context.abort(grpc.StatusCode.NOT_FOUND, message)


async def check_lease(
    replica: ReplicaInfo, opening: HandoffRequest.Open, context: grpc.aio.ServicerContext[Any, Any]
) -> None:
    """Ends a call from a worker that could not use this one's blocks."""
    await check_identity(replica, opening.worker_id, context)
    if difference := first_difference(replica.signature, opening.signature):
        message = f"The two workers differ in {difference}."
        await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)
