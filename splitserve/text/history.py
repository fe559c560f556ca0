"""Ties earlier tool calls to their results, whatever ids the client gave them."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import count, groupby
from typing import Any, NamedTuple

# A message is as in OpenAI's API, with a call's arguments as JSON text.
Message = dict[str, Any]


class _Matched(NamedTuple):
    message: Message
    # For a tool's result, this is the index of its call within the latest turn that made calls.
    call_index: int | None


def with_call_ids(messages: list[Message], id_of: Callable[[str, int], str]) -> list[Message]:
    """Numbers the calls through the whole conversation, and has each result name its call."""
    numbers = count()
    latest_ids: list[str] = []
    renamed = []
    for message, call_index in _match_results(messages):
        calls = message.get("tool_calls")
        if calls:
            latest_ids = [id_of(call["function"]["name"], next(numbers)) for call in calls]
            calls = [call | {"id": new_id} for call, new_id in zip(calls, latest_ids, strict=True)]
            message = message | {"tool_calls": calls}
        elif call_index is not None:
            message = message | {"tool_call_id": latest_ids[call_index]}
        renamed.append(message)
    return renamed


def with_results_in_order(messages: list[Message]) -> list[Message]:
    """Sorts each run of results by call, for formats in which only position ties the two."""
    ordered = []
    for _, run in groupby(_match_results(messages), lambda each: each.message["role"] == "tool"):
        # Messages that answer no call keep their order, after those that do.
        by_call = sorted(run, key=lambda each: (each.call_index is None, each.call_index))
        ordered += [each.message for each in by_call]
    return ordered


def _match_results(messages: list[Message]) -> Iterator[_Matched]:
    """A result whose id matches no unanswered call is taken to answer the first such call."""
    # These are the ids of the latest turn's unanswered calls, by index. A plain dict would be
    # slower to give its first entry with each one that is deleted before it.
    unanswered: OrderedDict[int, str] = OrderedDict()
    # Calls may share an id. Each list is in descending order, so `pop` gives the earliest.
    indices_by_id: dict[str, list[int]] = {}
    for message in messages:
        call_index = None
        calls = message.get("tool_calls")
        if calls:
            unanswered = OrderedDict(enumerate(call.get("id", "") for call in calls))
            indices_by_id = {}
            for index, call_id in reversed(unanswered.items()):
                indices_by_id.setdefault(call_id, []).append(index)
        elif message["role"] == "tool" and unanswered:
            first_id = next(iter(unanswered.values()))
            indices = indices_by_id.get(message.get("tool_call_id", "")) or indices_by_id[first_id]
            call_index = indices.pop()
            del unanswered[call_index]
        yield _Matched(message, call_index)
