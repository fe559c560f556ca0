"""The list of model families."""

import pkgutil
import subprocess
import sys

import pytest

from splitserve.models.decoder import Decoder
from splitserve.models.registry import FAMILIES

LIST_IMPORTS = """
import sys
import splitserve.models.registry
print(*sys.modules)
"""


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.model_types[0])
def test_an_entry_names_a_decoder_in_the_folder_of_its_config(family):
    model_class = pkgutil.resolve_name(family.model_class)
    assert issubclass(model_class, Decoder)
    package = family.config_class.__module__.removesuffix(".config")
    assert model_class.__module__ == f"{package}.model"


def test_no_model_type_belongs_to_two_families():
    model_types = [name for family in FAMILIES for name in family.model_types]
    assert len(model_types) == len(set(model_types))


def test_the_configs_import_neither_torch_nor_pydantic():
    modules = subprocess.check_output([sys.executable, "-c", LIST_IMPORTS], text=True).split()
    assert "splitserve.models.llama.config" in modules
    assert "torch" not in modules
    assert "pydantic" not in modules
