"""Reads the text and JSON files of a checkpoint, however an editor saved them."""

import codecs
import json
from pathlib import Path
from typing import Any

from splitserve.errors import UserError


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except FileNotFoundError:
        raise UserError(f"{path} is missing.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text.") from None


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return value


def read_optional_object(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.exists() else {}
