"""A folder that is deleted or overwritten while a worker starts."""

import shutil
import subprocess
import sys

import pytest

from splitserve.checkpoint.folder import open_checkpoint
from splitserve.checkpoint.weights import CheckpointReader
from splitserve.errors import UserError
from splitserve.kernels.select import select_kernels
from splitserve.models.build import whole_model
from tests.support.checkpoints import make_checkpoint

# This runs a real worker, and deletes its folder once it has passed every check.
DELETING_SCRIPT = """
import shutil, sys
from splitserve.cli.main import main
from splitserve.worker import preflight

def check_and_delete(config, host, check=preflight.preflight):
    checked = check(config, host)
    shutil.rmtree(config.model)
    return checked

preflight.preflight = check_and_delete
main(sys.argv[1:])
"""


@pytest.fixture
def folder(checkpoints, tmp_path):
    return shutil.copytree(checkpoints["v2"], tmp_path / "model")


def train_on(folder):
    make_checkpoint(folder, "v2", seed=1)


@pytest.mark.parametrize(
    ("change", "cause"), [(shutil.rmtree, "can no longer be read"), (train_on, "changed while")]
)
def test_weights_are_not_read_from_a_file_that_went_or_changed_since_its_check(
    folder, change, cause
):
    checkpoint = open_checkpoint(folder)
    change(folder)
    kernels = select_kernels("native", "float32", threads=1)
    with pytest.raises(UserError, match=f"model.safetensors {cause}.*Leave the model's folder"):
        whole_model(checkpoint.config, kernels, CheckpointReader(checkpoint), 64)


@pytest.mark.full
def test_a_worker_whose_folder_is_deleted_during_its_start_says_so_in_one_line(folder):
    arguments = ["decode", folder, "--grpc-port=0", "--transport=tcp"]
    command = [sys.executable, "-c", DELETING_SCRIPT, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert "model.safetensors can no longer be read" in line
