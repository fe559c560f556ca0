"""The parts of a checkpoint that deal with text. Workers read them and send them to routers."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from splitserve.errors import UserError
from splitserve.text import tiktoken_model
from splitserve.text.jsonfile import read_json_object, read_text

TEXT_FILES = (
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
# These models publish their chat format as Python, which is never run, so deepseek.jinja stands in.
_BUILT_IN_TEMPLATE_TYPES = ("deepseek_v32", "deepseek_v4")
# generation_config.json may give a default for each of these, within this range.
_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 2**31),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "max_new_tokens": (1, 2**31),
}


@dataclass(frozen=True)
class TextFiles:
    tokenizer_json: str
    # The template is empty if the model has none.
    chat_template: str
    # Templates use these by name, such as bos_token.
    special_tokens: dict[str, str]
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]

    @classmethod
    def read(cls, folder: Path) -> Self:
        settings = _read_optional(folder / "special_tokens_map.json")
        settings |= _read_optional(folder / "tokenizer_config.json")
        eos_token_ids = {
            *_eos_token_ids(folder / "config.json"),
            *_eos_token_ids(folder / "generation_config.json"),
        }
        return cls(
            tokenizer_json=json.dumps(_tokenizer(folder, settings), separators=(",", ":")),
            sampling_defaults=_sampling_defaults(folder),
            chat_template=_chat_template(folder, settings) or _built_in_template(folder),
            special_tokens=_special_tokens(settings),
            eos_token_ids=sorted(eos_token_ids),
        )


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """A token is given either as its text or as an object that has the text as its content."""
    tokens = {}
    for name, value in settings.items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            tokens[name] = text
    return tokens


def _eos_token_ids(path: Path) -> list[int]:
    value = _read_optional(path).get("eos_token_id")
    if value is None:
        return []
    ids = value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) and token >= 0 for token in ids):
        raise UserError(f"{path}: eos_token_id should be a token id or a list of them.")
    return ids


def _tokenizer(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    json_path = folder / "tokenizer.json"
    tiktoken_path = folder / "tiktoken.model"
    if tiktoken_path.exists() and not json_path.exists():
        return tiktoken_model.convert(tiktoken_path, settings.get("added_tokens_decoder"))
    return read_json_object(json_path)


def _sampling_defaults(folder: Path) -> dict[str, float]:
    settings = _read_optional(folder / "generation_config.json")
    defaults = {}
    for name, (low, high) in _SAMPLING_RANGES.items():
        value = settings.get(name)
        if value is None:
            continue
        if not (isinstance(value, int | float) and low <= value <= high):
            raise UserError(f"{folder}/generation_config.json: {name} should be {low} to {high}.")
        request_name = "max_tokens" if name == "max_new_tokens" else name
        defaults[request_name] = value
    return defaults


def _chat_template(folder: Path, settings: dict[str, Any]) -> str:
    path = folder / "chat_template.jinja"
    if path.exists():
        return read_text(path)
    template = settings.get("chat_template")
    if isinstance(template, list):
        by_name = {
            entry.get("name"): entry.get("template")
            for entry in template
            if isinstance(entry, dict)
        }
        template = by_name.get("default")
    return template if isinstance(template, str) else ""


def _built_in_template(folder: Path) -> str:
    model_type = _read_optional(folder / "config.json").get("model_type")
    if model_type not in _BUILT_IN_TEMPLATE_TYPES:
        return ""
    source = read_text(Path(__file__).with_name("deepseek.jinja"))
    return f"{{% set model_type = '{model_type}' %}}\n{source}"
