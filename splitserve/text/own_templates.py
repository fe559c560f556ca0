"""The chat templates that splitserve supplies: those of V3.2 and V4, and the demo model's tools."""

import json
from pathlib import Path
from typing import Any

from splitserve.text.jsonfile import read_optional_object, read_text
from splitserve.text.prompt_texts import ENCODER_FILES, read_prompt_texts

# Only the demo checkpoint's config.json has this key.
DEMO_VERSION_KEY = "splitserve_format_version"


def complete(template: str, folder: Path) -> tuple[str, tuple[str, ...]]:
    """Takes a checkpoint's own template. Returns the one to serve, and any warnings."""
    config = read_optional_object(folder / "config.json")
    # A model that was tuned from the demo has the key too, and may have a template of its own.
    if DEMO_VERSION_KEY in config and "named SmolLM" in template:
        return _source("demo.jinja"), ()
    model_type = config.get("model_type")
    if template or not isinstance(model_type, str) or model_type not in ENCODER_FILES:
        return template, ()
    texts, warnings = read_prompt_texts(folder, model_type)
    return _source("deepseek.jinja", model_type=model_type, texts=texts._asdict()), warnings


def _source(file: str, **constants: Any) -> str:
    """The constants go into the source, which is all that a worker sends to its routers."""
    settings = [
        f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}\n"
        for name, value in constants.items()
    ]
    return "".join(settings) + read_text(Path(__file__).with_name(file))
