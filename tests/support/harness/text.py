"""The made-up model's tokenizer, chat template and sampling defaults."""

import json
import tempfile
from pathlib import Path

from splitserve.text.files import TextFiles
from tests.support.checkpoints import EOS, TEMPLATE, write_tokenizer


def text_files(markers=(), template=TEMPLATE, model_type="deepseek_v3", generation_config=None):
    """What a worker reads from a checkpoint that has the tests' tokenizer and these settings."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tokenizer(folder, markers, template)
        config = {"model_type": model_type, "eos_token_id": EOS}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "generation_config.json").write_text(json.dumps(generation_config or {}))
        return TextFiles.read(folder)
