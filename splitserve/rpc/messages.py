"""Protobuf messages as plain JSON values, and streamed replies as whole ones."""

from copy import copy
from typing import Any

from google.protobuf.message import Message

from splitserve.v1.registry_pb2 import ROLE_DECODE, ROLE_PREFILL
from splitserve.v1.router_pb2 import GenerateReply, GenerateRequest, Resume, ToolCall

ROLE_CODES = {"prefill": ROLE_PREFILL, "decode": ROLE_DECODE}
ROLE_NAMES = {code: name for name, code in ROLE_CODES.items()}

# In vLLM and llama.cpp too, this asks for a random seed.
_NO_SEED = -1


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
    if not isinstance(value, float):
        return value
    # The prices of a step's terms are tiny, and must keep their digits.
    return round(value, 2) if abs(value) >= 1 else float(f"{value:.3g}")


def add_fields(total: Message, part: Message) -> None:
    """Adds each count of one message to another's, in nested messages too."""
    for field, value in part.ListFields():
        if isinstance(value, Message):
            add_fields(getattr(total, field.name), value)
        else:
            setattr(total, field.name, getattr(total, field.name) + value)


def has_seed(request: GenerateRequest) -> bool:
    return request.HasField("seed") and request.seed != _NO_SEED


def has_progress(resume: Resume) -> bool:
    """A request that resumes from no tokens is a new one."""
    return any(answer.token_ids for answer in resume.answers.values())


def note_progress(reply: GenerateReply, progress: Resume) -> None:
    """Adds a reply to what a stream needs in order to be resumed."""
    # Only a call's first reply names the model and its weights, and has the cached tokens.
    if reply.model:
        progress.cached_tokens = reply.cached_tokens
        progress.fingerprint = progress.fingerprint or reply.fingerprint
    answer = progress.answers[reply.index]
    answer.token_ids.extend(reply.token_ids)
    answer.is_finished = bool(reply.finish_reason)


class ReplyJoiner:
    """Joins the replies of one answer as they come, in time and memory linear in its length."""

    def __init__(self) -> None:
        self._joined = GenerateReply()
        self._text = bytearray()
        self._reasoning = bytearray()
        self._arguments: list[bytearray] = []
        self._calls: list[ToolCall] = []

    def add(self, reply: GenerateReply) -> None:
        self._joined.MergeFrom(reply)
        self._text += reply.text.encode()
        self._reasoning += reply.reasoning.encode()
        for piece in reply.tool_calls:
            # Only the first piece of a tool call has an id.
            if piece.id:
                self._calls.append(copy(piece))
                self._arguments.append(bytearray())
            self._arguments[-1] += piece.arguments.encode()

    def joined(self) -> GenerateReply:
        joined = self._joined
        joined.text = self._text.decode()
        joined.reasoning = self._reasoning.decode()
        del joined.tool_calls[:]
        for call, arguments in zip(self._calls, self._arguments, strict=True):
            call.arguments = arguments.decode()
            joined.tool_calls.append(call)
        return joined


def join_replies(replies: list[GenerateReply]) -> GenerateReply:
    """Joins the replies of one answer."""
    joiner = ReplyJoiner()
    for reply in replies:
        joiner.add(reply)
    return joiner.joined()


def join_answers(replies: list[GenerateReply]) -> list[GenerateReply]:
    """Joins a request's replies into one for each answer, in the order of their indexes."""
    answers: dict[int, list[GenerateReply]] = {}
    for reply in replies:
        answers.setdefault(reply.index, []).append(reply)
    return [join_replies(answers[index]) for index in sorted(answers)]
