"""Requests are counted, before they are parsed, as their parsers would count them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.errors import InvalidRequestError
from splitserve.rpc import limits, sizes, wire
from splitserve.v1.router_pb2 import GenerateRequest

TEXTS = st.text('a\\",[{狐', max_size=6)
VALUES = st.recursive(
    st.integers() | TEXTS,
    lambda values: st.lists(values, min_size=1) | st.dictionaries(TEXTS, values, min_size=1),
)


def containers_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + sum(map(containers_in, value)) if isinstance(value, list) else 0


@given(VALUES, st.integers(1, 9))
def test_what_strings_hold_is_not_counted_wherever_the_json_is_sliced(value, slice_bytes):
    text = json.dumps([value]).encode()
    containers = containers_in([value])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sizes, "_SLICE_BYTES", slice_bytes)
        patch.setattr(limits, "JSON_CONTAINERS", limits.Limit("Containers", containers))
        sizes.JsonCounts().add(text)
        patch.setattr(limits, "JSON_CONTAINERS", limits.Limit("Containers", containers - 1))
        with pytest.raises(InvalidRequestError):
            sizes.JsonCounts().add(text)


def test_nested_fields_are_counted_and_a_packed_list_is_one(monkeypatch):
    request = GenerateRequest(
        prompt_token_ids=range(1000),
        temperature=0.5,
        logit_bias={1: 1, 2: 2},
        messages=[{"role": "user", "tool_calls": [{"name": "f"}, {}]}],
    )
    data = request.SerializeToString()
    monkeypatch.setattr(limits, "GRPC_FIELDS", limits.Limit("Fields", 9))
    assert wire.parse_counted(GenerateRequest, data) == request
    monkeypatch.setattr(limits, "GRPC_FIELDS", limits.Limit("Fields", 8))
    with pytest.raises(InvalidRequestError, match="Fields"):
        wire.parse_counted(GenerateRequest, data)


@given(st.binary(max_size=40))
def test_any_bytes_are_parsed_or_refused(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "GRPC_FIELDS", limits.Limit("Fields", 4))
        try:
            parsed = wire.parse_counted(GenerateRequest, data)
        except InvalidRequestError:
            return
    assert parsed.SerializeToString() == GenerateRequest.FromString(data).SerializeToString()
