"""`make rdma-check`: runs this folder's tests on this host's RDMA device, or else on Soft-RoCE."""

import subprocess
import sys

from splitserve.kvtransfer.rdma import rdma_ports
from tests.rdma.virtual_machine import run_in_guest

# Imports are slow under emulation, so pytest loads only the plugins that it needs.
PLUGINS = "--disable-plugin-autoload -p pytest_timeout -p tests.tally -p no:cacheprovider"
PYTEST = f"-m pytest -m slow -v -s --tb=short --color=no --confcutdir=tests/rdma {PLUGINS}"


def main():
    command = [sys.executable, *PYTEST.split(), "--timeout=600", "tests/rdma", *sys.argv[1:]]
    if rdma_ports():
        return subprocess.call(command)
    print("This host has no RDMA device, so Soft-RoCE runs in a virtual machine.", flush=True)
    return run_in_guest(command)


if __name__ == "__main__":
    sys.exit(main())
