"""Checks and measures this machine's GPU: `make gpu-check`. Its arguments go to pytest.

The parts run in order of value, and each line is written as it comes, so a run that is cut short
still leaves its results.
"""

import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
WHEELS = ROOT / "build" / "gpu-wheels"
PACKAGES = ROOT / "build" / "gpu-packages"
REPORT = ROOT / "build" / "gpu-check.txt"

PYTEST = ["-m", "pytest", "--confcutdir=tests/gpu", "-m", "", "-q", "--tb=short", "-rfEs"]
CLUSTER_TESTS = "tests/gpu/test_cluster.py"
# pytest ends with this when its arguments select no test.
NO_TESTS = 5


def environment():
    """Unpacks any wheels that `make gpu-wheels` gathered, and puts them first on Python's path."""
    folders = [ROOT]
    if WHEELS.is_dir():
        folders.append(PACKAGES)
        install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--upgrade"]
        command = [sys.executable, "-m", "pip", *install, f"--target={PACKAGES}"]
        subprocess.run([*command, *WHEELS.glob("*.whl")], check=True)
    if inherited := os.environ.get("PYTHONPATH"):
        folders.append(inherited)
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "PYTHONUNBUFFERED": "1"}


def parts(pytest_arguments):
    # Most of the tests' time is compiling, so each core takes some.
    parallel = []
    serial = []
    if importlib.util.find_spec("xdist"):
        parallel = [f"--numprocesses={len(os.sched_getaffinity(0))}", "--dist=worksteal"]
        serial = ["--numprocesses=0"]
    kernel_tests = [*PYTEST, "tests/gpu", f"--ignore={CLUSTER_TESTS}", *parallel]
    return {
        "Kernels, graphs and transfers": [*kernel_tests, *pytest_arguments],
        "A whole cluster": [*PYTEST, CLUSTER_TESTS, "--capture=no", *pytest_arguments, *serial],
        "The kernels' speed": ["-m", "splitserve.bench.gpu"],
    }


def main():
    start = time.monotonic()
    REPORT.parent.mkdir(exist_ok=True)
    env = environment()
    failed = []
    with REPORT.open("w") as report:

        def write(line):
            for file in (sys.stdout, report):
                print(line, file=file, flush=True)

        for title, arguments in parts(sys.argv[1:]).items():
            write(f"\n== {title} (at {time.monotonic() - start:.0f} s)")
            with subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=env,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            ) as process:
                for line in process.stdout:
                    write(line.rstrip())
            if process.returncode not in (0, NO_TESTS):
                failed.append(title)
        outcome = f"FAILED: {'; '.join(failed)}." if failed else "Nothing failed."
        write(f"\n{outcome} The check took {time.monotonic() - start:.0f} s, and is in {REPORT}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
