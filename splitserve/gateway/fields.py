"""What the request bodies of every dialect are built from.

Types are checked here; the router checks ranges, for gRPC clients too. The OpenAPI document
publishes the name, docstring and fields of every body that a route takes.
"""

import json
from typing import Annotated, Any, ClassVar, get_args

import pydantic
from pydantic import Field, StrictInt

from splitserve.gateway.bodies import FAIL_FAST
from splitserve.gateway.unsupported import Table, refuse_unsupported
from splitserve.rpc import limits

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
TokenIds = Annotated[list[TokenId], FAIL_FAST]

_MAX_QUOTED_CHARACTERS = 60


class Body(pydantic.BaseModel):
    """Null means absent, and unknown fields are ignored."""

    unsupported: ClassVar[Table] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse_unsupported(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None}
        refuse_unsupported(fields, cls.unsupported)
        return fields


def by_type(*kinds: type[Body], default: str | None = None) -> pydantic.BeforeValidator:
    """Annotates a body, or a union of them, so that any other `type` is refused by its name."""
    known = [name for kind in kinds for name in get_args(kind.model_fields["type"].annotation)]

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        name = value.get("type") or default
        if name is None:
            raise ValueError(f"needs a type, such as {known[0]}")
        if name not in known:
            raise ValueError(
                f"the type {str(name)[:_MAX_QUOTED_CHARACTERS]} is not supported. "
                f"Here it may be {', '.join(known)}"
            )
        return value | {"type": name}

    return pydantic.BeforeValidator(check)


def or_text(**element: str) -> pydantic.BeforeValidator:
    """Annotates a list that may be given as a string. That fills the one empty field here."""

    def as_list(value: Any) -> Any:
        if isinstance(value, str):
            return [{name: given or value for name, given in element.items()}]
        return value

    return pydantic.BeforeValidator(as_list, json_schema_input_type=str | list[dict[str, Any]])


def count_listed(elements: list[Any], field: str) -> int:
    """Counts what a field lists in all the elements, which have not been validated yet."""
    values = (element.get(field) for element in elements if isinstance(element, dict))
    return sum(len(value) for value in values if isinstance(value, list))


def check_message_counts(messages: Any) -> None:
    """Refuses too many messages or parts, before any time goes into validating them."""
    if isinstance(messages, list):
        limits.MESSAGES.check(len(messages))
        limits.CONTENT_PARTS.check(count_listed(messages, "content"))


def to_json_text(value: dict[str, Any]) -> str:
    return json.dumps(value, ensure_ascii=False)
