"""Reads --config: a YAML file whose keys are flags without their dashes, as in vLLM."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from splitserve.errors import UserError


class GivenFlag(NamedTuple):
    name: str
    # A switch on the command line has no value.
    value: str | None
    # For a message, this names the file and line that gave the flag.
    place: str = ""


def read_config_file(path: Path) -> list[GivenFlag]:
    try:
        return list(
            _read_flags(yaml.compose(path.expanduser().read_bytes(), yaml.SafeLoader), path)
        )
    except OSError as error:
        raise UserError(f"--config {path} cannot be read: {error.strerror}.") from None
    except yaml.reader.ReaderError:
        raise UserError(f"--config {path} is not UTF-8 or UTF-16 text.") from None
    except yaml.MarkedYAMLError as error:
        # The library's own message quotes the line, which may have a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{path}, line {line}: this is not YAML. Write one flag on a line, such as "
            "max-model-len: 32k, indent with spaces, and quote a value that has punctuation."
        ) from None
    except RecursionError:
        raise UserError(f"--config {path} is nested too deeply.") from None


def _read_flags(root: yaml.Node | None, path: Path) -> Iterator[GivenFlag]:
    if root is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"--config {path} should have a flag on each line, such as port: 8000.")
    names = set()
    for key, node in root.value:
        place = f"{path}, line {key.start_mark.line + 1}: "
        name = "--" + str(key.value).lstrip("-").replace("_", "-")
        if name in names:
            raise UserError(f"{place}{key.value} is given twice. For several values, use a list.")
        names.add(name)
        for element in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if element.tag != "tag:yaml.org,2002:null":
                yield GivenFlag(name, _as_text(element, place), place)


def _as_text(node: yaml.Node, place: str) -> str:
    """A scalar stays as it was written, so that a key such as 0123 is not read as a number."""
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    try:
        return json.dumps(yaml.safe_load(yaml.serialize(node)))
    except (TypeError, ValueError):
        raise UserError(f"{place}the value cannot be written as JSON.") from None
