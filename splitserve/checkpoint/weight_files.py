"""Chooses the files that hold a folder's weights, and the copy of each tensor that counts."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from splitserve.checkpoint.adapters import check_no_adapter
from splitserve.checkpoint.remarks import first_and_count
from splitserve.checkpoint.safetensors_header import DAMAGE_REMEDY, Tensors
from splitserve.errors import UserError
from splitserve.text.jsonfile import read_json_object

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


@dataclass(frozen=True)
class WeightFiles:
    folder: Path
    paths: list[Path]
    # This is the index's file for each tensor. A single file has no index.
    placement: dict[str, Path] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def merge(self, headers: Mapping[Path, Tensors]) -> tuple[Tensors, list[str]]:
        """Joins the files' tensors, with remarks on any that lie where the index does not say."""
        holders = defaultdict(list)
        for path, header in headers.items():
            for name in header:
                holders[name].append(path)

        tensors = {}
        stale = []
        misplaced = []
        for name, paths in holders.items():
            chosen = self._choose(name, paths)
            tensors[name] = headers[chosen][name]
            stale += [f"{name} in {path.name}" for path in paths if path != chosen]
            if self.placement.get(name, chosen) != chosen:
                misplaced.append(f"{name} in {chosen.name}")

        remarks = []
        if stale:
            remarks.append(
                f"Ignoring copies that the index does not list: {first_and_count(stale)}."
            )
        if misplaced:
            remarks.append(
                f"Reading {first_and_count(misplaced)}, although the index names another file."
            )
        return tensors, remarks

    def _choose(self, name: str, holders: list[Path]) -> Path:
        if self.placement.get(name) in holders:
            return self.placement[name]
        if len(holders) > 1:
            raise UserError(
                f"Both {holders[0]} and {holders[1].name} hold {name}, and {INDEX_FILE} does not "
                "say which to use. Save the model again, into an empty folder."
            )
        return holders[0]


def find_weight_files(folder: Path, file_names: Collection[str]) -> WeightFiles:
    """`file_names` lists the folder. Of those files, only the index need be on disk yet."""
    placement = {}
    remarks = check_no_adapter(folder, file_names)
    # Like transformers, this prefers the single file.
    if SINGLE_FILE in file_names:
        paths = [folder / SINGLE_FILE]
        if INDEX_FILE in file_names:
            remarks.append(
                f"Reading {SINGLE_FILE} and ignoring {INDEX_FILE}, as transformers does."
            )
    elif INDEX_FILE in file_names:
        placement = _read_index(folder / INDEX_FILE)
        paths = sorted(set(placement.values()))
    else:
        raise UserError(f"{folder / SINGLE_FILE} is missing. {_remedy_for_no_weights(file_names)}")

    unread = sorted(
        name for name in file_names if name.endswith(".safetensors") and folder / name not in paths
    )
    if unread:
        remarks.append(f"Ignoring weights that are not the model's: {first_and_count(unread)}.")
    return WeightFiles(folder, paths, placement, remarks)


def list_folder(folder: Path) -> list[str]:
    try:
        return [path.name for path in folder.iterdir()]
    except OSError as error:
        raise UserError(f"{folder} cannot be read: {error.strerror}.") from None


def _read_index(path: Path) -> dict[str, Path]:
    weight_map = read_json_object(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{path} is damaged: it has no weight_map. {DAMAGE_REMEDY}")
    # A large model has 100,000 tensors in a few hundred files, so each path is made only once.
    paths = {name: path.parent / name for name in set(map(str, weight_map.values()))}
    return {tensor: paths[str(name)] for tensor, name in weight_map.items()}


def _remedy_for_no_weights(file_names: Collection[str]) -> str:
    suffixes = {Path(name).suffix for name in file_names}
    if ".safetensors" in suffixes:
        return f"Shards need their {INDEX_FILE}, and a single file must have this name."
    if ".gguf" in suffixes:
        return "GGUF files are not read: serve the safetensors model that they were made from."
    if suffixes & {".bin", ".pt", ".pth"}:
        return "Pickled weights can run code and are not read: convert to safetensors."
    return DAMAGE_REMEDY
