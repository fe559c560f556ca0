"""Ties earlier tool calls to their results, whatever ids the client gave them."""

from collections.abc import Callable, Iterator
from itertools import count, groupby
from typing import Any

Message = dict[str, Any]  # as in OpenAI's API, with a call's arguments as JSON text


def with_call_ids(messages: list[Message], id_of: Callable[[str, int], str]) -> list[Message]:
    """Numbers the calls through the whole conversation, and has each result name its call."""
    numbers, ids, renamed = count(), [], []
    for message, place in _placed(messages):
        if given := message.get("tool_calls"):
            ids = [id_of(call["function"]["name"], next(numbers)) for call in given]
            calls = [call | {"id": new} for call, new in zip(given, ids, strict=True)]
            message = message | {"tool_calls": calls}
        elif place is not None:
            message = message | {"tool_call_id": ids[place]}
        renamed.append(message)
    return renamed


def with_results_in_order(messages: list[Message]) -> list[Message]:
    """For formats in which only its position says which call a result is for."""
    runs = groupby(_placed(messages), lambda pair: pair[0]["role"] == "tool")
    return [
        message
        for _, run in runs
        for message, _ in sorted(run, key=lambda pair: (pair[1] is None, pair[1]))
    ]


def _placed(messages: list[Message]) -> Iterator[tuple[Message, int | None]]:
    """Each result comes with the place of its call among the latest ones. If its id does not
    tell, that is the first call still unanswered."""
    waiting: dict[int, str] = {}
    by_id: dict[str, list[int]] = {}
    for message in messages:
        place = None
        if calls := message.get("tool_calls"):
            waiting, by_id = {i: call.get("id", "") for i, call in enumerate(calls)}, {}
            for i in reversed(waiting):
                by_id.setdefault(waiting[i], []).append(i)
        elif message["role"] == "tool" and waiting:
            first = next(iter(waiting.values()))
            place = (by_id.get(message.get("tool_call_id", "")) or by_id[first]).pop()
            del waiting[place]
        yield message, place
