"""PEFT adapters, such as LoRAs, which splitserve does not apply.

transformers applies one if peft is installed and otherwise passes over it, so a folder that holds
an adapter has no single right result.
"""

from collections.abc import Collection
from pathlib import Path

from splitserve.errors import UserError

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def check_no_adapter(folder: Path, file_names: Collection[str]) -> list[str]:
    """Refuses an adapter, and remarks on the config of one that a merge has left behind."""
    if ADAPTER_CONFIG not in file_names:
        return []
    if "config.json" in file_names and not any(name in file_names for name in _ADAPTER_WEIGHTS):
        return [f"Ignoring {ADAPTER_CONFIG}, as no adapter's weights lie beside it."]
    raise UserError(
        f"{folder} holds a PEFT adapter, such as a LoRA, which splitserve does not apply. "
        "Merge it with peft's merge_and_unload(), and save the model into an empty folder. "
        f"If these weights are merged already, serve a copy without {ADAPTER_CONFIG}."
    )
