"""Builds the native CPU kernels once per instruction set. The rest is in pyproject.toml."""

import copy
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("splitserve/kernels/cpu/csrc")
FLAGS = ["-O3", "-g0", "-std=gnu11", "-pthread", "-fvisibility=hidden", "-fno-math-errno"]
INSTRUCTION_SETS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        "-mavx512f",
        "-mavx512bw",
        "-mavx512vl",
    ]


class BuildInParallel(build_ext):
    """Builds the libraries at the same time, each in a folder of its own, as they share sources."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = len(INSTRUCTION_SETS)

    def build_extension(self, ext: Extension) -> None:
        # Each build runs on a thread, so each gets its own copy of this command's settings.
        command = copy.copy(self)
        command.build_temp = str(Path(self.build_temp) / ext.name)
        build_ext.build_extension(command, ext)


setup(
    cmdclass={"build_ext": BuildInParallel},
    ext_modules=[
        Extension(
            f"splitserve.kernels.cpu._{name}",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            libraries=["m"],
            # Without a compiler, the install goes on and the plain-torch backend serves.
            optional=True,
        )
        for name, flags in INSTRUCTION_SETS.items()
    ],
)
