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
_BUILT_IN_CHATS = ("deepseek_v32", "deepseek_v4")  # published as Python, which is never run
_DEFAULT_RANGES = {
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
    chat_template: str  # empty if the model has none
    special_tokens: dict[str, str]  # such as bos_token, which templates use
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]

    @classmethod
    def read(cls, folder: Path) -> Self:
        def optional(name: str) -> dict[str, Any]:
            return read_json_object(folder / name) if (folder / name).exists() else {}

        settings = optional("special_tokens_map.json") | optional("tokenizer_config.json")
        special = {
            name: text
            for name, value in settings.items()
            if name.endswith("_token")
            and isinstance(text := value.get("content") if isinstance(value, dict) else value, str)
        }
        eos = {
            token
            for name in ("config.json", "generation_config.json")
            for token in _token_ids(optional(name).get("eos_token_id"), folder / name)
        }
        tokenizer = json.dumps(_tokenizer(folder, settings), separators=(",", ":"))
        defaults = _sampling_defaults(optional("generation_config.json"), folder)
        template = _chat_template(folder, settings) or _built_in_template(optional("config.json"))
        return cls(tokenizer, template, special, sorted(eos), defaults)


def _tokenizer(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    usual, ranks = folder / "tokenizer.json", folder / "tiktoken.model"
    if ranks.exists() and not usual.exists():
        return tiktoken_model.convert(ranks, settings.get("added_tokens_decoder"))
    return read_json_object(usual)


def _sampling_defaults(settings: dict[str, Any], folder: Path) -> dict[str, float]:
    given = {name: settings[name] for name in _DEFAULT_RANGES if settings.get(name) is not None}
    for name, value in given.items():
        least, most = _DEFAULT_RANGES[name]
        if not (isinstance(value, int | float) and least <= value <= most):
            raise UserError(f"{folder}/generation_config.json: {name} should be {least} to {most}.")
    return {name.replace("_new_", "_"): value for name, value in given.items()}


def _token_ids(value: Any, path: Path) -> list[int]:
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) and token >= 0 for token in ids):
        raise UserError(f"{path}: eos_token_id should be a token id or a list of them.")
    return ids


def _chat_template(folder: Path, settings: dict[str, Any]) -> str:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    template = settings.get("chat_template")
    if isinstance(template, list):
        named = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
        template = named.get("default")
    return template if isinstance(template, str) else ""


def _built_in_template(config: dict[str, Any]) -> str:
    if (model_type := config.get("model_type")) not in _BUILT_IN_CHATS:
        return ""
    source = read_text(Path(__file__).with_name("deepseek.jinja"))
    return f"{{% set model_type = '{model_type}' %}}\n{source}"
