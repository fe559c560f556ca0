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
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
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
_RESERVED_IDS = 256
# Kimi's loader accepts two more special tokens than its models have.
_MAX_RESERVED_IDS = 258

_SPLIT = {"type": "Split", "pattern": {"Regex": _PATTERN}, "behavior": "Isolated", "invert": False}
_BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}
_ADDED_TOKEN_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}


def convert(path: Path, declared: Any) -> dict[str, Any]:
    """`declared` is the added_tokens_decoder of tokenizer_config.json."""
    ranks = _read_ranks(path)
    return {
        "added_tokens": _added_tokens(declared, ranks, path.with_name("tokenizer_config.json")),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [_SPLIT, _BYTE_LEVEL]},
        "decoder": _BYTE_LEVEL,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": ranks, "merges": _merges(ranks)},
    }


def _merges(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins any two neighbours that make a token, the token of lowest rank first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=lambda token: ranks[token])
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]


def _read_ranks(path: Path) -> dict[str, int]:
    """Each token's rank, which is also its id. The tokens are in byte-level spelling."""
    numbered = enumerate(read_text(path).split("\n"), start=1)
    lines = [(number, line) for number, line in numbered if line.strip()]
    ranks: dict[str, int] = {}
    unused_ranks = set(range(len(lines)))
    for number, line in lines:
        try:
            encoded, digits = line.split()
            data = binascii.a2b_base64(encoded, strict_mode=True)
            rank = int(digits)
        except ValueError:
            raise _damaged(path, f"line {number} should be a token in base64 and a rank") from None
        token = data.decode("latin-1").translate(CHARACTER_OF)
        if token in ranks:
            raise _damaged(path, f"line {number} repeats a token")
        if rank not in unused_ranks:
            raise _damaged(path, f"line {number} needs its own rank from 0 to {len(lines) - 1}")
        unused_ranks.remove(rank)
        ranks[token] = rank
    missing_bytes = [byte for character, byte in BYTE_OF.items() if character not in ranks]
    if missing_bytes:
        raise _damaged(path, f"no line has the byte {min(missing_bytes):#04x}")
    return ranks


def _added_tokens(declared: Any, ranks: dict[str, int], path: Path) -> list[dict[str, Any]]:
    """`tokenizers` numbers these in order, whatever their ids say, so none may be left out."""
    first_id = len(ranks)
    _check_declared(declared, first_id, path)
    end_id = max(first_id + _RESERVED_IDS, *(int(key) + 1 for key in declared))
    added: dict[str, dict[str, Any]] = {}
    for token_id in range(first_id, end_id):
        entry = declared.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>"})
        text = entry["content"]
        if text in added or text in ranks:
            raise _damaged(path, f"added token {token_id} repeats a token")
        is_special = bool(entry.get("special", True))
        added[text] = {"id": token_id, "content": text, "special": is_special} | _ADDED_TOKEN_FLAGS
    return list(added.values())


def _check_declared(declared: Any, first_id: int, path: Path) -> None:
    if not (declared and isinstance(declared, dict)):
        raise UserError(f"{path} needs an added_tokens_decoder, to name the special tokens.")
    reserved_ids = range(first_id, first_id + _MAX_RESERVED_IDS)
    allowed_keys = {str(token_id) for token_id in reserved_ids}
    for key, entry in declared.items():
        if key not in allowed_keys:
            raise UserError(
                f"{path} adds token {key}, but tiktoken.model leaves ids {first_id} to "
                f"{reserved_ids[-1]} for that. Is one of them cut short?"
            )
        text = entry.get("content") if isinstance(entry, dict) else None
        if not (isinstance(text, str) and text):
            raise _damaged(path, f"added token {key} has no content")


def _damaged(path: Path, finding: str) -> UserError:
    return UserError(f"{path} is damaged: {finding}.")
