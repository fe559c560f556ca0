"""Remarks on what a folder's JSON files say and splitserve does not do. Workers log them."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from splitserve.models.config import ModelConfig
from splitserve.models.config_fields import Json, without_nulls
from splitserve.models.rope_config import overruled_rope_settings
from splitserve.text.jsonfile import read_json_object, read_optional_object, read_text

# transformers' `generate` applies these settings, unless they are empty or have these values.
_UNAPPLIED_GENERATION_SETTINGS = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": None,
    "min_new_tokens": None,
    "no_repeat_ngram_size": None,
    "num_beams": 1,
    "sequence_bias": None,
    "stop_strings": None,
    "suppress_tokens": None,
    "typical_p": 1,
}


def first_and_count(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{items[0]} and {len(items) - 1} more"


def config_remarks(folder: Path, config: ModelConfig) -> Iterator[str]:
    path = folder / "config.json"
    raw = without_nulls(config.text_fields(read_json_object(path)))
    for name in _repeated_keys(path):
        yield f"config.json gives {name} more than once, and only the last counts."
    for ignored, used in overruled_rope_settings(raw):
        yield f"Ignoring {ignored} in config.json and using {used}, as transformers does."
    yield from config.remarks_on(raw)
    yield from _generation_remarks(folder / "generation_config.json")


def _repeated_keys(path: Path) -> list[str]:
    repeated: list[str] = []

    def note_repeats(pairs: list[tuple[str, Any]]) -> Json:
        counts = Counter(name for name, _ in pairs)
        repeated.extend(name for name, count in counts.items() if count > 1)
        return dict(pairs)

    json.loads(read_text(path), object_pairs_hook=note_repeats)
    return repeated


def _generation_remarks(path: Path) -> Iterator[str]:
    settings = read_optional_object(path)
    names = [
        name
        for name, neutral in _UNAPPLIED_GENERATION_SETTINGS.items()
        if settings.get(name) and settings[name] != neutral
    ]
    if names:
        yield f"Ignoring {', '.join(names)} in {path.name}, which splitserve does not apply."
