"""Translates between the engine's types and the messages of decode.proto."""

from splitserve.engine.sampling_params import LogitBias, SampledToken, SamplingParams
from splitserve.v1 import decode_pb2


def sampling_params(message: decode_pb2.Sampling) -> SamplingParams:
    """The message's fields have the same names as the parameters."""
    fields = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    fields["stop_tokens"] = frozenset(message.stop_tokens)
    fields["logit_bias"] = LogitBias.of(message.logit_bias) if message.logit_bias else None
    fields["logprobs"] = message.logprobs if message.HasField("logprobs") else None
    return SamplingParams(**fields)


def add_tokens(reply: decode_pb2.DecodeReply, tokens: list[SampledToken]) -> None:
    for token in tokens:
        reply.tokens.append(token.id)
        if token.logprob is not None:
            reply.scores.append(scores_of(token))


def scores_of(token: SampledToken) -> decode_pb2.Scores:
    return decode_pb2.Scores(
        logprob=token.logprob or 0,
        top_tokens=[other for other, _ in token.alternatives],
        top_logprobs=[logprob for _, logprob in token.alternatives],
    )
