"""Reads the file that --tenants names. docs/tenants.md describes it.

The file holds keys, so no message quotes any of its values but a tenant's name.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import yaml
from pydantic import Field

from splitserve.errors import InvalidRequestError, UserError

# A name appears in gRPC metadata, in logs and in the labels of metrics.
_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}$"
_KEY = r"^[!-~]+$"
_MAX_FILE_BYTES = 4 << 20
# The deepest value is a key, in a list, in a tenant, in a list, in the file.
_MAX_DEPTH = 4

Location = tuple[str | int, ...]

_EXPLANATIONS = {
    "name": "should be 1 to 64 ASCII letters, digits or any of _.@-",
    "keys": "should be a list of one or more keys, each printable ASCII with no spaces",
    "weight": "should be a number from 0.001 to 1,000,000",
    "max_streams": "should be a whole number above 0",
    "tokens_per_minute": "should be a whole number above 0",
    "best_priority": "should be a whole number",
    "tenants": "should be a list of one or more tenants, each with a name and keys",
    "version": "should be 1",
}


class Tenant(pydantic.BaseModel, extra="forbid", frozen=True):
    name: Annotated[str, Field(pattern=_NAME)]
    keys: Annotated[list[Annotated[str, Field(pattern=_KEY)]], Field(min_length=1, repr=False)]
    weight: Annotated[float, Field(ge=0.001, le=1e6)] = 1
    max_streams: Annotated[int, Field(gt=0)] | None = None
    tokens_per_minute: Annotated[int, Field(gt=0, lt=2**63)] | None = None
    # A lower priority goes first, so this is the lowest that the tenant's requests may have.
    best_priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0

    def check_answers(self, answers: int) -> None:
        """Refuses a request that no wait would let in."""
        if self.max_streams and answers > self.max_streams:
            raise InvalidRequestError(
                f"The request asks for {answers} answers, and the tenant {self.name} may have "
                f"{self.max_streams} at once."
            )


class _TenantsFile(pydantic.BaseModel, extra="forbid"):
    version: Literal["1"] = "1"
    tenants: Annotated[list[Tenant], Field(min_length=1)]


def read_tenants(path: Path, operator_keys: list[str]) -> list[Tenant]:
    reader = _Reader(path)
    try:
        tenants = _TenantsFile.model_validate(reader.read()).tenants
    except pydantic.ValidationError as error:
        # A misspelt setting also causes a missing one, and says more than that does.
        first = min(error.errors(), key=lambda each: each["type"] == "missing")
        raise reader.error_at(first["loc"], _explain(first["loc"], first["type"])) from None

    names = set()
    owners = dict.fromkeys(operator_keys, "the operator")
    for index, tenant in enumerate(tenants):
        if tenant.name in names:
            raise reader.error_at(("tenants", index, "name"), f"{tenant.name} is listed twice")
        names.add(tenant.name)
        for position, key in enumerate(tenant.keys):
            if key in owners:
                location = ("tenants", index, "keys", position)
                raise reader.error_at(location, f"this key already belongs to {owners[key]}")
            owners[key] = f"the tenant {tenant.name}"
    return tenants


def _explain(location: Location, error_type: str) -> str:
    setting = next((part for part in reversed(location) if isinstance(part, str)), "tenants")
    if error_type == "extra_forbidden":
        known = _TenantsFile.model_fields if len(location) == 1 else Tenant.model_fields
        return f"this is not a setting; the settings here are {', '.join(known)}"
    if error_type == "missing" or not location:
        return f"`{setting}` is missing"
    return f"`{setting}` {_EXPLANATIONS[setting]}"


class _Reader:
    """Keeps the line of each value. Every scalar stays text, so a key such as 0123 is not 83."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: dict[Location, int] = {(): 1}
        self._seen_nodes: set[int] = set()

    def read(self) -> Any:
        try:
            with self._path.expanduser().open("rb") as file:
                data = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            raise UserError(f"--tenants {self._path} cannot be read: {error.strerror}.") from None
        if len(data) > _MAX_FILE_BYTES:
            raise UserError(f"--tenants {self._path} is larger than {_MAX_FILE_BYTES >> 20} MiB.")
        try:
            root = yaml.compose(data, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            line = data[: error.position].count(b"\n") + 1
            raise self._error(line, "this is not UTF-8 or UTF-16 text") from None
        except RecursionError:
            raise self._error(1, "the file is nested too deeply") from None
        return {} if root is None else self._value(root, ())

    def error_at(self, location: Location, problem: str) -> UserError:
        while location not in self._lines:
            location = location[:-1]
        return self._error(self._lines[location], problem)

    def _error(self, line: int, problem: str) -> UserError:
        return UserError(f"{self._path}, line {line}: {problem}.")

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> UserError:
        mark = error.problem_mark or error.context_mark
        # What follows the first quotation mark may be part of a key.
        problem = (error.problem or "").partition("'")[0].rstrip(" ,")
        advice = "Indent with spaces, close every bracket, and quote keys that have punctuation"
        if error.context_mark and mark and error.context_mark.line < mark.line:
            problem += f", in what begins on line {error.context_mark.line + 1}"
        return self._error(mark.line + 1 if mark else 1, f"this is not YAML ({problem}). {advice}")

    def _value(self, node: yaml.Node, location: Location) -> Any:
        self._lines.setdefault(location, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            return node.value
        # No two tenants may share keys, so an alias of a list or a mapping is always a mistake.
        if len(location) >= _MAX_DEPTH or id(node) in self._seen_nodes:
            raise self.error_at(location, "a list or a mapping cannot be nested or repeated here")
        self._seen_nodes.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*location, index)) for index, item in enumerate(node.value)]
        settings = {}
        for name_node, value in node.value:
            line = name_node.start_mark.line + 1
            name = name_node.value
            if not isinstance(name, str) or (*location, name) in self._lines:
                raise self._error(line, "each setting needs a plain name, given only once")
            self._lines[(*location, name)] = line
            if value.tag != "tag:yaml.org,2002:null":
                settings[name] = self._value(value, (*location, name))
        return settings
