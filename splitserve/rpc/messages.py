"""Protobuf messages as plain JSON values, and streamed replies as whole ones."""

from typing import Any

from google.protobuf.message import Message

from splitserve.v1.router_pb2 import GenerateReply


def to_json(message: Message) -> dict[str, Any]:
    """Unlike protobuf's own mapping, it keeps 64-bit counts as numbers and unset fields as null."""
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            fields[field.name] = [_plain(item) for item in value]
        elif field.has_presence and not message.HasField(field.name):
            fields[field.name] = None
        else:
            fields[field.name] = _plain(value)
    return fields


def _plain(value: Any) -> Any:
    if isinstance(value, Message):
        return to_json(value)
    return round(value, 2) if isinstance(value, float) else value


def join_replies(replies: list[GenerateReply]) -> GenerateReply:
    joined = GenerateReply()
    for reply in replies:
        joined.MergeFrom(reply)
    joined.text = "".join(reply.text for reply in replies)
    joined.reasoning = "".join(reply.reasoning for reply in replies)
    del joined.tool_calls[:]
    for piece in (piece for reply in replies for piece in reply.tool_calls):
        if piece.id:
            joined.tool_calls.append(piece)
        else:
            joined.tool_calls[-1].arguments += piece.arguments
    return joined


def join_answers(replies: list[GenerateReply]) -> list[GenerateReply]:
    """One for each index, in order."""
    answers: dict[int, list[GenerateReply]] = {}
    for reply in replies:
        answers.setdefault(reply.index, []).append(reply)
    return [join_replies(answers[index]) for index in sorted(answers)]
