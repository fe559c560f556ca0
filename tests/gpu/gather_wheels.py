"""Gathers the wheels that a whole cluster needs on an offline GPU machine: `make gpu-wheels`."""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "build" / "gpu-wheels"
MOST_BYTES = 60 << 20
# A machine that has torch, safetensors and transformers has these, with all that they need.
PRESENT = {"torch", "numpy", "safetensors", "tokenizers", "huggingface_hub", "jinja2", "filelock"}
# pip matches a wheel's glibc version exactly, so each is named.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 35))]
# Only NIXL's UCX backend is used. Its expert-parallel kernels and its tools are half of the wheel.
UNUSED_IN_NIXL = re.compile(r"nixl_ep|\.scripts/|perftest|libplugin_(?!UCX)|libaws-|libazure-")


def download(requirements, python_version, *options):
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += [f"--dest={FOLDER}", f"--constraint={ROOT / 'constraints.txt'}"]
    command += [f"--python-version={python_version}"]
    command += [f"--platform={platform}" for platform in PLATFORMS]
    subprocess.run([*command, *options, *requirements], check=True)


def leave_out_unused_files(wheel):
    whole = wheel.rename(wheel.with_suffix(".whole"))
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(wheel, "w") as target:
        for member in source.infolist():
            if not UNUSED_IN_NIXL.search(member.filename):
                target.writestr(member, source.read(member))
    whole.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="that of the GPU machine")
    python_version = parser.parse_args().python_version

    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    missing = [each for each in requirements if re.match(r"[\w-]+", each)[0] not in PRESENT]
    nixl = [each for each in missing if each.startswith("nixl")]
    others = [each for each in missing if each not in nixl]
    shutil.rmtree(FOLDER, ignore_errors=True)
    download([*others, "httpx", "pytest-timeout"], python_version)
    # NIXL would bring torch with it.
    download(nixl, python_version, "--no-deps")
    leave_out_unused_files(next(FOLDER.glob("nixl*.whl")))

    sizes = [wheel.stat().st_size for wheel in FOLDER.iterdir()]
    print(f"{FOLDER} has {len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB in all.")
    if sum(sizes) > MOST_BYTES:
        sys.exit(f"That is more than {MOST_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
