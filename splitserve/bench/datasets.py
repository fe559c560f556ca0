"""Reads recorded traffic: Mooncake traces and ShareGPT conversations."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from splitserve.errors import UserError
from splitserve.text.jsonfile import read_text

log = logging.getLogger(__name__)

# Each hash in a Mooncake trace stands for this many tokens.
TRACE_BLOCK_TOKENS = 512

_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_ASKERS = ("human", "user")

Record = TypeVar("Record")


@dataclass(frozen=True)
class Arrival:
    """One request of a trace."""

    seconds: float
    # These are the hashes of the prompt's blocks. Equal hashes stand for equal prefixes.
    blocks: list[bytes]
    prompt_tokens: int = 1
    output_tokens: int = 1


def read_trace(path: Path) -> list[Arrival]:
    arrivals = _read_records(path, _parse_arrival, "a timestamp in ms and a list of hash_ids")
    trace = [arrival for arrival in arrivals if arrival.blocks]
    if not trace:
        raise UserError(f"{path} has no requests.")
    return sorted(trace, key=lambda arrival: arrival.seconds)


def _parse_arrival(record: Any) -> Arrival:
    seconds = float(record["timestamp"]) / 1000
    if not math.isfinite(seconds) or not isinstance(record["hash_ids"], list):
        raise ValueError
    hashes = [str(int(hash_id)).encode() for hash_id in record["hash_ids"]]
    return Arrival(
        seconds=seconds,
        blocks=hashes,
        prompt_tokens=int(record.get("input_length", len(hashes) * TRACE_BLOCK_TOKENS)),
        output_tokens=int(record.get("output_length", 1)),
    )


def read_sharegpt(path: Path) -> list[tuple[str, str]]:
    """Returns the first question of each conversation that has one, with its answer."""
    expected = "conversations, each turn with from and value"
    firsts = list(_read_records(path, _parse_first_exchange, expected))
    exchanges = [pair for pair in firsts if pair]
    if not exchanges:
        speakers = " or ".join(_ASKERS)
        raise UserError(f"{path} has no question from a speaker named {speakers} with an answer.")
    if len(exchanges) < len(firsts):
        log.warning(
            "Skipping %d of the %d conversations in %s, which have no question with an answer.",
            len(firsts) - len(exchanges),
            len(firsts),
            path,
        )
    return exchanges


def _parse_first_exchange(record: Any) -> tuple[str, str] | None:
    turns = [_parse_turn(turn) for turn in record["conversations"] or []]
    for (speaker, question), (next_speaker, answer) in pairwise(turns):
        if speaker in _ASKERS and next_speaker not in _ASKERS and question and answer:
            return question, answer
    return None


def _parse_turn(turn: Any) -> tuple[str, str]:
    """Scraped conversations have nulls where a message was lost."""
    speaker = turn["from"] or ""
    text = turn["value"] or ""
    return speaker.strip().lower(), text.strip()


def _read_records(path: Path, parse: Callable[[Any], Record], expected: str) -> Iterator[Record]:
    """Reads one JSON array, or a record on each line. In both, an error names the record's line."""
    text = read_text(path).rstrip()
    position = 0
    end = len(text)
    if text.lstrip().startswith("["):
        if not text.endswith("]"):
            raise UserError(f"{path} is cut short: its array does not end.")
        position = text.index("[") + 1
        end -= 1

    decoder = json.JSONDecoder()
    while True:
        separator = _BETWEEN_RECORDS.match(text, position)
        start = separator.end() if separator else position
        if start >= end:
            return
        try:
            record, position = decoder.raw_decode(text, start)
            yield parse(record)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            line = text.count("\n", 0, start) + 1
            raise UserError(f"{path}, line {line}: expected an object with {expected}.") from None
