"""Reads recorded traffic: Mooncake traces and ShareGPT conversations."""

import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from splitserve.errors import UserError
from splitserve.text.jsonfile import read_text

TRACE_BLOCK_TOKENS = 512

_BETWEEN_RECORDS = re.compile(r"[\s,]*")

Record = TypeVar("Record")


@dataclass(frozen=True)
class Arrival:
    seconds: float
    blocks: list[bytes]  # equal names stand for equal prefixes
    prompt_tokens: int = 1
    output_tokens: int = 1


def read_trace(path: Path) -> list[Arrival]:
    def parse(record: Any) -> Arrival:
        blocks = [str(int(block)).encode() for block in record["hash_ids"]]
        arrival = Arrival(
            float(record["timestamp"]) / 1000,
            blocks,
            int(record.get("input_length", len(blocks) * TRACE_BLOCK_TOKENS)),
            int(record.get("output_length", 1)),
        )
        if not math.isfinite(arrival.seconds) or not isinstance(record["hash_ids"], list):
            raise ValueError
        return arrival

    trace = [a for a in _read(path, parse, "a timestamp in ms and a list of hash_ids") if a.blocks]
    if not trace:
        raise UserError(f"{path} has no requests.")
    return sorted(trace, key=lambda arrival: arrival.seconds)


def read_sharegpt(path: Path) -> list[tuple[str, str]]:
    """The first question of each conversation that has one, with its answer."""

    def parse(record: Any) -> tuple[str, str] | None:
        turns = [(turn["from"], turn["value"].strip()) for turn in record["conversations"]]
        for (speaker, question), (_, answer) in pairwise(turns):
            if speaker in ("human", "user") and question and answer:
                return question, answer
        return None

    pairs = list(filter(None, _read(path, parse, "conversations, each turn with from and value")))
    if not pairs:
        raise UserError(f"{path} has no question with an answer.")
    return pairs


def _read(path: Path, parse: Callable[[Any], Record], expected: str) -> Iterator[Record]:
    """Takes one JSON array or a record a line, and knows each record's line in both."""
    text, decoder = read_text(path).rstrip(), json.JSONDecoder()
    at, end = 0, len(text)
    if text.lstrip().startswith("["):
        if not text.endswith("]"):
            raise UserError(f"{path} is cut short: its array does not end.")
        at, end = text.index("[") + 1, end - 1
    while (gap := _BETWEEN_RECORDS.match(text, at)) and (start := gap.end()) < end:
        try:
            record, at = decoder.raw_decode(text, start)
            yield parse(record)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            line = text.count("\n", 0, start) + 1
            raise UserError(f"{path}, line {line}: expected an object with {expected}.") from None
