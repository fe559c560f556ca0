"""Parses gRPC requests, after counting their fields.

Two bytes on the wire can become a message of a hundred in memory, and protobuf's parser holds the
GIL. A large request's fields are therefore counted first, with nothing built.
"""

from functools import cache, partial
from typing import Any, TypeVar

from google.protobuf.message import DecodeError, Message

from splitserve.errors import InvalidRequestError
from splitserve.rpc import limits
from splitserve.rpc.offload import offload

Request = TypeVar("Request", bound=Message)

# These are protobuf's wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_VARINT_BITS = 70
_MIN_FIELD_BYTES = 2


async def parse_request(request_type: type[Request], data: bytes) -> Request:
    limits.GRPC_BYTES.check(len(data))
    return await offload(len(data), partial(parse_counted, request_type, data))


def parse_counted(request_type: type[Request], data: bytes) -> Request:
    try:
        if len(data) > _MIN_FIELD_BYTES * limits.GRPC_FIELDS.most:
            _count_fields(memoryview(data), request_type.DESCRIPTOR, counted=0)
        return request_type.FromString(data)
    except (DecodeError, IndexError):
        raise InvalidRequestError(f"The request is not a {request_type.__name__}.") from None


def _count_fields(data: memoryview, descriptor: Any, counted: int) -> int:
    """Adds a message's fields, and those of the messages in it. A packed list is one field."""
    nested = _nested_messages(descriptor)
    position = 0
    while position < len(data):
        counted += 1
        limits.GRPC_FIELDS.check(counted)
        tag, position = _read_varint(data, position)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, position = _read_varint(data, position)
        elif wire_type == _LENGTH_DELIMITED:
            length, start = _read_varint(data, position)
            position = start + length
            if length and number in nested:
                counted = _count_fields(data[start:position], nested[number], counted)
        elif wire_type in _FIXED_BYTES:
            position += _FIXED_BYTES[wire_type]
        else:
            raise DecodeError
    return counted


@cache
def _nested_messages(descriptor: Any) -> dict[int, Any]:
    """The types of the fields to look into, by number. A map's entry of numbers is one field."""
    return {
        field.number: field.message_type
        for field in descriptor.fields
        if field.message_type and not _is_entry_of_numbers(field.message_type)
    }


def _is_entry_of_numbers(descriptor: Any) -> bool:
    return descriptor.GetOptions().map_entry and not descriptor.fields_by_name["value"].message_type


def _read_varint(data: memoryview, position: int) -> tuple[int, int]:
    """Returns the number at a position, and the position after it."""
    value = 0
    shift = 0
    while (byte := data[position]) >= 0x80:
        value |= (byte & 0x7F) << shift
        shift += 7
        position += 1
        if shift >= _MAX_VARINT_BITS:
            raise DecodeError
    return value | byte << shift, position + 1
