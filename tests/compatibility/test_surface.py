"""Nothing that a release made public may go or change. Additions are welcome."""

from typing import Annotated

import pytest
import typer

from tests.compatibility.surface import (
    PARTS,
    describe_commands,
    describe_routes,
    find_breaks,
    read_released,
)

ALLOWED_CHANGES = (
    # This default depends on the device. tests/planner/test_step_defaults.py holds CPUs to 1,024.
    " --max-num-batched-tokens: default was 1024, and is now None.",
    # This flag also takes `auto`, its new default. tests/cli/test_flags.py tries its numbers.
    " --local-prefill-tokens: default was 16, and is now None.",
    " --local-prefill-tokens: type was 'int', and is now 'n|auto'.",
    " --local-prefill-tokens: min was 0, and is now None.",
    # With --url, a running cluster says what its devices hold.
    " plan --device-memory: required was True, and is now None.",
)


@pytest.mark.parametrize("part", PARTS)
def test_everything_that_was_released_is_still_there(part):
    released = read_released(part)
    assert released
    breaks = find_breaks(released, PARTS[part]())
    breaks = [each for each in breaks if not each.endswith(ALLOWED_CHANGES)]
    assert not breaks, "\n".join(breaks)


@pytest.mark.parametrize(
    ("part", "name"),
    [
        ("commands", "splitserve bench plot"),
        ("commands", "splitserve up --block-size"),
        ("http", "GET /metrics"),
        ("http", "POST /v1/chat/completions messages [item] role"),
        ("protobuf", "splitserve.v1.Router Generate"),
        ("protobuf", "splitserve.v1.GenerateRequest top_k"),
        ("protobuf", "splitserve.v1.Role ROLE_DECODE"),
        ("python", "splitserve.client.Client __init__ api_key"),
        ("python", "splitserve.v1.router_pb2_grpc RouterStub"),
    ],
)
def test_the_guard_names_what_went(part, name):
    current = read_released(part)
    del current[name]
    assert find_breaks(read_released(part), current) == [f"{name} is gone."]


def surface_of(function):
    app = typer.Typer(add_completion=False)
    app.command()(function)
    return describe_commands(typer.main.get_command(app), "tool")


def released_tool(size: Annotated[int, typer.Option("--size", "-s", min=1)] = 16):
    pass


def test_the_guard_notices_each_change_to_a_flag():
    def changed_tool(
        folder: Annotated[str, typer.Option()],
        size: Annotated[int, typer.Option("--size", min=1, max=64)] = 32,
    ):
        pass

    assert find_breaks(surface_of(released_tool), surface_of(changed_tool)) == [
        "tool --size: spellings was ['--size', '-s'], and is now ['--size'].",
        "tool --size: default was 16, and is now 32.",
        "tool --size: max was None, and is now 64.",
        "tool --folder is new, so it cannot be required.",
    ]


def test_the_guard_allows_a_new_flag_and_a_new_spelling():
    def extended_tool(
        size: Annotated[int, typer.Option("--size", "-s", "--length", min=1)] = 16,
        quiet: bool = False,
    ):
        pass

    assert find_breaks(surface_of(released_tool), surface_of(extended_tool)) == []


def test_the_guard_notices_a_request_field_that_accepts_less():
    def route_taking(*types):
        field = {"anyOf": [{"type": name} for name in types]}
        body = {"content": {"application/json": {"schema": {"properties": {"stop": field}}}}}
        return describe_routes({"paths": {"/generate": {"post": {"requestBody": body}}}})

    assert find_breaks(route_taking("string"), route_taking("string", "null")) == []
    assert find_breaks(route_taking("string", "null"), route_taking("string")) == [
        "POST /generate stop: accepts was ['null', 'string'], and is now ['string']."
    ]
