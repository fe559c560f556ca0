"""Tools' schemas as Pydantic, Zod and MCP servers write them."""

import datetime
import decimal
import enum
import ipaddress
import json
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field


class Unit(enum.Enum):
    CELSIUS = "c"
    KELVIN = "k"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]


class Folder(BaseModel):
    name: str
    folders: list["Folder"] = []


_PYDANTIC_TYPES = {
    "set": set[int],
    "path": Path,
    "file path": pydantic.FilePath,
    "bytes": bytes,
    "secret": pydantic.SecretStr,
    "uuid4": pydantic.UUID4,
    "uuid": uuid.UUID,
    "url": pydantic.HttpUrl,
    "date and time": datetime.datetime,
    "time span": datetime.timedelta,
    "decimal": decimal.Decimal,
    "network": ipaddress.IPv4Network,
    "enum": Unit | None,
    "keys of an enum": dict[Unit, float],
    "keys with a pattern": dict[Annotated[str, Field(pattern="^[a-z]+$")], int],
    "tuple": tuple[int, str],
    "discriminated union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "recursive": Folder,
    "int64": Annotated[int, Field(ge=-(2**63), le=2**63 - 1)],
    "json text": pydantic.Json[list[int]],
    "anything": Any,
}
_TEXT = {"type": "string"}
_WHOLE = {"type": "integer"}


def _object(required, **keywords):
    return {"type": "object", "properties": required, "required": list(required)} | keywords


# These have the shapes that servers get from Rust's schemars, from Go, and from OpenAPI documents.
_MCP_SCHEMAS = {
    "no arguments": {"type": "object", "properties": {}},
    "no type": {},
    "unsigned": _object({"line": _WHOLE | {"format": "uint32", "minimum": 0.0}}),
    "uint64": _object({"size": _WHOLE | {"format": "uint64", "minimum": 0, "maximum": 2**64 - 1}}),
    "nullable": _object(
        {"note": _TEXT | {"nullable": True}, "id": {"type": ["string", "integer"]}}
    ),
    "overlapping oneOf": _object({"id": {"oneOf": [_TEXT, _TEXT | {"format": "uuid"}, _WHOLE]}}),
    "one of two fields": {
        "type": "object",
        "properties": {"id": _WHOLE, "name": _TEXT},
        "oneOf": [{"required": ["id"]}, {"required": ["name"]}],
    },
    "not": _object({"branch": _TEXT | {"not": {"const": "main"}}}),
    "condition": _object(
        {"mode": {"enum": ["a", "b"]}},
        **{"if": {"properties": {"mode": {"const": "a"}}}, "then": {"required": ["depth"]}},
    ),
    "dependencies": _object({"user": _TEXT}, dependencies={"password": ["user"]}),
    "at least one field": {"properties": {"title": _TEXT, "body": _TEXT}, "minProperties": 1},
    "headers": _object({"headers": {"patternProperties": {"^(?!host)": _TEXT}, "type": "object"}}),
    "word boundary": _object({"query": _TEXT | {"pattern": "\\bselect\\b"}}),
    "upload": _object({"file": _TEXT | {"format": "binary", "contentMediaType": "image/png"}}),
    "a schema as an argument": _object({"schema": {"$ref": "https://example.invalid/schema"}}),
    "fields named as keywords": _object({"not": _TEXT | {"format": "path"}, "pattern": _WHOLE}),
}
# Zod 4 wrote the first of these, and zod-to-json-schema the others.
_ZOD_SCHEMAS = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())

SCHEMAS = {
    **{
        f"pydantic: {name}": pydantic.create_model("Arguments", value=kind).model_json_schema()
        for name, kind in _PYDANTIC_TYPES.items()
    },
    **{f"mcp: {name}": schema for name, schema in _MCP_SCHEMAS.items()},
    **_ZOD_SCHEMAS,
}
