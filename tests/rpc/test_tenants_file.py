"""The file that --tenants names."""

import json
import random

import pytest

from splitserve.errors import UserError
from splitserve.rpc.tenants import Tenant, read_tenants
from tests.support.command_line import run_in_process

FILE = """\
# Café's teams.
tenants:
  - name: search
    keys: [hush-1, 0123]
    weight: 2.5
    max_streams: 4
  - name: batch
    keys:
      - hush-2
    tokens_per_minute: 1000
    best_priority: 5
"""
TENANTS = [
    Tenant(name="search", keys=["hush-1", "0123"], weight=2.5, max_streams=4),
    Tenant(name="batch", keys=["hush-2"], tokens_per_minute=1000, best_priority=5),
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tenants.yaml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_it_is_read_as_people_save_it(path, encoding, newline):
    path.write_text(FILE, encoding, newline=newline)
    assert read_tenants(path, []) == TENANTS


def test_json_is_read_too(path):
    tenants = [tenant.model_dump() for tenant in TENANTS]
    path.write_text(json.dumps({"version": 1, "tenants": tenants}, indent=2))
    assert read_tenants(path, []) == TENANTS


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("weight: 2.5", "weight: 0", "line 5: `weight` should be a number"),
        ("weight: 2.5", "weight: nan", "line 5: `weight` should be a number"),
        ("weight: 2.5", "wieght: 2.5", "line 5: this is not a setting"),
        ("weight: 2.5", "max_streams: 2", "line 6: each setting needs a plain name, given only"),
        ("max_streams: 4", "max_streams: many", "line 6: `max_streams` should be a whole"),
        ("name: batch", "name: search", "line 7: search is listed twice"),
        ("name: batch", "name: a/b", "line 7: `name` should be"),
        ("hush-2", "hush-1", "line 9: this key already belongs to the tenant search"),
        ("hush-2", "hush-op", "line 9: this key already belongs to the operator"),
        ("hush-2", "hush 2", "line 9: `keys` should be"),
        ("    keys: [hush-1, 0123]\n", "", "line 3: `keys` is missing"),
        ("    weight", "\tweight", "line 5: this is not YAML"),
        ("0123]", "0123", "begins on line 4"),
        ("hush-2", "*hush", "line 9: this is not YAML"),
        ("tenants:", "version: 2\ntenants:", "line 2: `version` should be 1"),
        (FILE, "", "line 1: `tenants` is missing"),
    ],
)
def test_a_mistake_is_named_by_its_line_and_shows_no_key(path, right, wrong, message):
    path.write_text(FILE.replace(right, wrong))
    with pytest.raises(UserError) as raised:
        read_tenants(path, ["hush-op"])
    assert message in str(raised.value)
    assert "hush" not in str(raised.value)


def test_another_encoding_is_named_as_the_cause(path):
    path.write_text(FILE, "cp1252")
    with pytest.raises(UserError, match="line 1: this is not UTF-8"):
        read_tenants(path, [])


def test_any_damage_is_read_or_named_by_a_line(path):
    source = random.Random(0)
    messages = []
    for _ in range(500):
        characters = list(FILE)
        for _ in range(source.randint(1, 3)):
            characters[source.randrange(len(FILE))] = source.choice(["", *"[]{}:-&*!?'\"\n #0"])
        path.write_text("".join(characters))
        try:
            read_tenants(path, [])
        except UserError as error:
            messages.append(str(error))
    assert len(messages) > 250
    assert all(", line " in message and "hush" not in message for message in messages)


def test_up_refuses_a_bad_file_before_it_looks_for_the_model(path):
    path.write_text("tenants: none")
    result = run_in_process("up", path.parent / "no-model", "--tenants", path)
    assert "line 1: `tenants` should be a list" in result.stderr
