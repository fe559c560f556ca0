"""The parts of a checkpoint that deal with text. Workers read them and send them to routers."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from splitserve.errors import UserError
from splitserve.text import own_templates, prompt_texts, tiktoken_model, tokenizer_config
from splitserve.text.jsonfile import read_json_object, read_optional_object, read_text

_TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
TEXT_FILES = (
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    _TOOL_TEMPLATE_FILE,
    "generation_config.json",
    *prompt_texts.ENCODER_FILES.values(),
)
_LAST_NEWLINE = re.compile(r"\r?\n\Z")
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
    # This has all that the other tokenizer files add to it.
    tokenizer_json: str
    # The template is empty if the model has none.
    chat_template: str
    # Templates use these by name, such as bos_token.
    special_tokens: dict[str, str]
    eos_token_ids: list[int]
    sampling_defaults: dict[str, float]
    # This hash is of the tokenizer without those additions, as workers' signatures have it.
    tokenizer_hash: str = ""
    # A worker gives these warnings when it starts.
    remarks: tuple[str, ...] = ()

    @classmethod
    def read(cls, folder: Path) -> Self:
        settings = tokenizer_config.read_settings(folder)
        stored, tokenizer = _tokenizer(folder, settings)
        eos_token_ids = {
            *_eos_token_ids(folder / "config.json"),
            *_eos_token_ids(folder / "generation_config.json"),
        }
        template, remarks = own_templates.complete(_chat_template(folder, settings), folder)
        return cls(
            tokenizer_json=_compact(tokenizer),
            tokenizer_hash=xxhash.xxh3_64_hexdigest(_compact(stored).encode()),
            sampling_defaults=_sampling_defaults(folder),
            chat_template=template,
            special_tokens=tokenizer_config.named_tokens(settings),
            eos_token_ids=sorted(eos_token_ids),
            remarks=remarks,
        )


def _eos_token_ids(path: Path) -> list[int]:
    value = read_optional_object(path).get("eos_token_id")
    if value is None:
        return []
    ids = value if isinstance(value, list) else [value]
    if not all(isinstance(token, int | float) and token >= 0 and token % 1 == 0 for token in ids):
        raise UserError(f"{path}: eos_token_id should be a token id or a list of them.")
    return list(map(int, ids))


def _compact(value: dict[str, Any]) -> str:
    return json.dumps(value, separators=(",", ":"))


def _tokenizer(folder: Path, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tokenizer as it is stored, and with the settings applied."""
    json_path = folder / "tokenizer.json"
    if json_path.exists():
        stored = read_json_object(json_path)
        return stored, tokenizer_config.amended(stored, settings, folder)
    tiktoken_path = folder / "tiktoken.model"
    if tiktoken_path.exists():
        converted = tiktoken_model.convert(tiktoken_path, settings.get("added_tokens_decoder"))
        return converted, converted
    # Those older files do not say how text is split: only the tokenizer's class knows that.
    raise UserError(
        f"{json_path} is missing. If the model has only vocab.json and merges.txt, or "
        "tokenizer.model, put it in a folder and have transformers write the file: "
        'python -c "from transformers import AutoTokenizer; '
        "AutoTokenizer.from_pretrained('FOLDER').save_pretrained('FOLDER')\". "
        "If it has no tokenizer, copy the tokenizer files of the model that it was made from."
    )


def _sampling_defaults(folder: Path) -> dict[str, float]:
    settings = read_optional_object(folder / "generation_config.json")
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
    """A model may have a second template for requests with tools. The two are joined into one."""
    paths = {"default": folder / "chat_template.jinja", "tool_use": folder / _TOOL_TEMPLATE_FILE}
    templates = {name: read_text(path) for name, path in paths.items() if path.exists()}
    templates = templates or _named_templates(settings.get("chat_template"))
    default = templates.get("default", "")
    if not (default and "tool_use" in templates):
        return default
    # Jinja drops a template's last newline, and the one after a tag.
    with_tools = _LAST_NEWLINE.sub("", templates["tool_use"])
    without_tools = _LAST_NEWLINE.sub("", default)
    return f"{{% if tools %}}\n{with_tools}{{%+ else %}}\n{without_tools}{{%+ endif %}}"


def _named_templates(setting: Any) -> dict[str, str]:
    by_name = setting if isinstance(setting, dict) else {"default": setting}
    if isinstance(setting, list):
        entries = [entry for entry in setting if isinstance(entry, dict)]
        by_name = {entry.get("name"): entry.get("template") for entry in entries}
    return {name: source for name, source in by_name.items() if isinstance(source, str)}
