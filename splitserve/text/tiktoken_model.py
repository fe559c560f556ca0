"""Converts Kimi's tiktoken vocabulary to a tokenizer.json, as its own loader is remote code."""

import binascii
from pathlib import Path
from typing import Any

from splitserve.errors import UserError
from splitserve.text.byte_level import BYTE_OF, CHARACTER_OF
from splitserve.text.jsonfile import read_text

# The file holds neither the split pattern nor the number of ids kept for special tokens.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _SUFFIX = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_RESERVED, _MOST_RESERVED = 256, 258  # Kimi's loader takes two more than its models have
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def convert(path: Path, declared: Any) -> dict[str, Any]:
    """`declared` is the added_tokens_decoder of tokenizer_config.json."""
    ranks = _read_ranks(path)
    # tiktoken joins any two neighbours that make a token, the token of lowest rank first.
    merges = [
        (token[:at], token[at:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for at in range(1, len(token))
        if token[:at] in ranks and token[at:] in ranks
    ]
    split = {"type": "Split", "pattern": {"Regex": _PATTERN}, "behavior": "Isolated"}
    return {
        "added_tokens": _added_tokens(declared, ranks, path.with_name("tokenizer_config.json")),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split | {"invert": False}, _BYTES]},
        "decoder": _BYTES,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": ranks, "merges": merges},
    }


def _read_ranks(path: Path) -> dict[str, int]:
    lines = [(n, line) for n, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    ranks: dict[str, int] = {}
    unused = set(range(len(lines)))
    for number, line in lines:
        try:
            encoded, digits = line.split()
            data, rank = binascii.a2b_base64(encoded, strict_mode=True), int(digits)
        except ValueError:
            raise _damaged(path, f"line {number} should be a token in base64 and a rank") from None
        token = data.decode("latin-1").translate(CHARACTER_OF)
        if token in ranks:
            raise _damaged(path, f"line {number} repeats a token")
        if rank not in unused:
            raise _damaged(path, f"line {number} needs its own rank from 0 to {len(lines) - 1}")
        unused.remove(rank)
        ranks[token] = rank
    if missing := [byte for character, byte in BYTE_OF.items() if character not in ranks]:
        raise _damaged(path, f"no line has the byte {min(missing):#04x}")
    return ranks


def _added_tokens(declared: Any, ranks: dict[str, int], path: Path) -> list[dict[str, Any]]:
    """The library numbers these in order, whatever their ids say, so none may be left out."""
    first = len(ranks)
    places = {str(i): i for i in range(first, first + _MOST_RESERVED)}
    if not (declared and isinstance(declared, dict)):
        raise UserError(f"{path} needs an added_tokens_decoder, to name the special tokens.")
    for key, entry in declared.items():
        if key not in places:
            raise UserError(
                f"{path} adds token {key}, but tiktoken.model leaves ids {first} to "
                f"{first + _MOST_RESERVED - 1} for that. Is one of them cut short?"
            )
        if not (isinstance(entry, dict) and isinstance(text := entry.get("content"), str) and text):
            raise _damaged(path, f"added token {key} has no content")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added: dict[str, dict[str, Any]] = {}
    for i in range(first, max(first + _RESERVED, *(places[key] + 1 for key in declared))):
        entry = declared.get(str(i), {"content": f"<|reserved_token_{i}|>"})
        text, special = entry["content"], bool(entry.get("special", True))
        if text in added or text in ranks:
            raise _damaged(path, f"added token {i} repeats a token")
        added[text] = {"id": i, "content": text, "special": special} | flags
    return list(added.values())


def _damaged(path: Path, finding: str) -> UserError:
    return UserError(f"{path} is damaged: {finding}.")
