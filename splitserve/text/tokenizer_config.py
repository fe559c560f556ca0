"""Applies what tokenizer_config.json and its older companions add to tokenizer.json.

People who fine-tune a model often list their new tokens only there. The rules are transformers',
except that `add_bos_token` counts: DeepSeek-V2 and the R1 distils have no other way to a BOS.
"""

import logging
from pathlib import Path
from typing import Any

from splitserve.errors import UserError
from splitserve.text.jsonfile import read_optional_object

log = logging.getLogger(__name__)

Json = dict[str, Any]

_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")


def read_settings(folder: Path) -> Json:
    """Reads tokenizer_config.json. The older files count only if it does not list the tokens."""
    path = folder / "tokenizer_config.json"
    settings = read_optional_object(path)
    if "added_tokens_decoder" not in settings:
        settings |= read_optional_object(folder / "special_tokens_map.json")
    if settings.get("split_special_tokens"):
        raise UserError(
            f"{path} sets split_special_tokens, which would turn the chat template's own markers "
            "into text. Remove it: the markers that messages quote stay text in any case."
        )
    return settings


def named_tokens(settings: Json) -> dict[str, str]:
    """The special tokens that templates use by name, such as bos_token."""
    return {name: _text_of(token) for name, token in _named(settings).items()}


def amended(tokenizer: Json, settings: Json, folder: Path) -> Json:
    """Returns tokenizer.json with the added tokens, and the BOS, that the settings give it."""
    try:
        added = _added_tokens(tokenizer, settings, folder)
        result = tokenizer | {"added_tokens": list(added.values())}
        bos = named_tokens(settings).get("bos_token")
        if bos and settings.get("add_bos_token"):
            result["post_processor"] = _with_bos(tokenizer.get("post_processor"), added[bos])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"tokenizer.json, or the list of added tokens beside it, is damaged in {folder}: "
            f"{error!r}. Save the tokenizer again with transformers' save_pretrained."
        ) from None
    return result


def _text_of(token: Any) -> Any:
    """A token is given either as its text or as an object that has the text as its content."""
    return token.get("content") if isinstance(token, dict) else token


def _named(settings: Json) -> Json:
    tokens = {name: value for name, value in settings.items() if name.endswith("_token")}
    if isinstance(settings.get("extra_special_tokens"), dict):
        tokens |= settings["extra_special_tokens"]
    return {name: token for name, token in tokens.items() if isinstance(_text_of(token), str)}


def _special(settings: Json) -> list[Any]:
    """All the special tokens, in the order in which transformers numbers the new ones."""
    standard = [f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    named = _named(settings)
    tokens = [named[name] for name in dict.fromkeys([*standard, *named]) if name in named]
    for key in _TOKEN_LISTS:
        if isinstance(settings.get(key), list):
            tokens += settings[key]
    return [token for token in tokens if _text_of(token)]


def _entry(token: Any, is_special: bool = False) -> Json:
    """A token as tokenizer.json lists it, but with no id."""
    given = token if isinstance(token, dict) else {"content": token}
    is_special = is_special or bool(given.get("special"))
    return {
        "content": given["content"],
        **{flag: bool(given.get(flag)) for flag in _MATCHING_FLAGS},
        "normalized": bool(given.get("normalized", not is_special)),
        "special": is_special,
    }


def _declared(settings: Json, folder: Path, known: Json) -> dict[int, Json]:
    """The added tokens that the files beside tokenizer.json list, by the ids that they give."""
    if "added_tokens_decoder" in settings:
        listed = settings["added_tokens_decoder"]
        return {int(key): _entry(token) for key, token in listed.items()}
    special = set(map(_text_of, _special(settings)))
    ids = read_optional_object(folder / "added_tokens.json")
    return {int(ids[text]): _entry(text, text in special) for text in ids if text not in known}


def _added_tokens(tokenizer: Json, settings: Json, folder: Path) -> dict[str, Json]:
    """Every added token, by its text. A new one takes the next free id."""
    added = {token["content"]: token for token in tokenizer.get("added_tokens", [])}
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    next_id = max([len(vocabulary), *(token["id"] + 1 for token in added.values())])

    def add(entry: Json) -> int:
        nonlocal next_id
        text = entry["content"]
        token_id: int = added[text]["id"] if text in added else vocabulary.get(text, next_id)
        next_id = max(next_id, token_id + 1)
        added[text] = {"id": token_id} | entry
        return token_id

    named = named_tokens(settings).values()
    for declared_id, entry in sorted(_declared(settings, folder, added).items()):
        text = entry["content"]
        if text in added and _entry(added[text]) == entry:
            continue
        token_id = add(entry | {"special": entry["special"] or text in named})
        if token_id != declared_id:
            log.warning(
                "%s lists the token %r as %d, but it is %d, as in transformers. "
                "To give it another id, add it to tokenizer.json.",
                folder,
                text,
                declared_id,
                token_id,
            )
    for token in _special(settings):
        if _text_of(token) not in added:
            add(_entry(token, is_special=True))
    return added


def _with_bos(processor: Json | None, bos: Json) -> Json:
    """Makes a post-processor begin each text with BOS, unless it puts a token there already."""
    steps = [processor] if processor else []
    if processor and processor["type"] == "Sequence":
        steps = processor["processors"]
    # A ByteLevel step changes only the offsets. Every other kind adds tokens.
    adding = next((step for step in steps if step["type"] != "ByteLevel"), None)
    if processor and adding and not _begins_with_text(adding):
        return processor
    text = {"Sequence": {"id": "A", "type_id": 0}}
    template: Json = adding or {"single": [text], "pair": [text], "special_tokens": {}}
    name = bos["content"]
    return template | {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": name, "type_id": 0}}, *template["single"]],
        "special_tokens": template["special_tokens"]
        | {name: {"id": name, "ids": [bos["id"]], "tokens": [name]}},
    }


def _begins_with_text(step: Json) -> bool:
    return bool(step["type"] == "TemplateProcessing" and "Sequence" in step["single"][0])
