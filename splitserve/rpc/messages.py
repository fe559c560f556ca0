"""Protobuf messages as plain JSON values, and streamed replies as whole ones."""

from typing import Any

from google.protobuf.message import Message

from splitserve.v1.router_pb2 import GenerateReply, Resume


def to_json(message: Message) -> dict[str, Any]:
    """Unlike protobuf's own mapping, this keeps 64-bit counts as numbers and unset as null."""
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            fields[field.name] = [_json_value(item) for item in value]
        elif field.has_presence and not message.HasField(field.name):
            fields[field.name] = None
        else:
            fields[field.name] = _json_value(value)
    return fields


def _json_value(value: Any) -> Any:
    if isinstance(value, Message):
        return to_json(value)
    return round(value, 2) if isinstance(value, float) else value


def note_progress(reply: GenerateReply, progress: Resume) -> None:
    """Adds a reply to what a stream needs in order to be resumed."""
    # Only a call's first reply names the model and its weights, and has the cached tokens.
    if reply.model:
        progress.cached_tokens = reply.cached_tokens
        progress.fingerprint = progress.fingerprint or reply.fingerprint
    answer = progress.answers[reply.index]
    answer.token_ids.extend(reply.token_ids)
    answer.is_finished = bool(reply.finish_reason)


def join_replies(replies: list[GenerateReply]) -> GenerateReply:
    """Joins the replies of one answer."""
    joined = GenerateReply()
    for reply in replies:
        joined.MergeFrom(reply)
    joined.text = "".join(reply.text for reply in replies)
    joined.reasoning = "".join(reply.reasoning for reply in replies)
    del joined.tool_calls[:]
    for reply in replies:
        for piece in reply.tool_calls:
            # Only the first piece of a tool call has an id.
            if piece.id:
                joined.tool_calls.append(piece)
            else:
                joined.tool_calls[-1].arguments += piece.arguments
    return joined


def join_answers(replies: list[GenerateReply]) -> list[GenerateReply]:
    """Joins a request's replies into one for each answer, in the order of their indexes."""
    answers: dict[int, list[GenerateReply]] = {}
    for reply in replies:
        answers.setdefault(reply.index, []).append(reply)
    return [join_replies(answers[index]) for index in sorted(answers)]
