"""The rules that keep the packages apart. docs/architecture.md explains them."""

import ast
import re
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import splitserve

PACKAGE = Path(splitserve.__file__).parent
# A package may import only from the lines below its own.
IMPORT_ORDER = [
    "__main__",
    "cli",
    "bench",
    "simulation",
    "launch",
    "gateway router worker",
    "prefill decode",
    "executor",
    "kvtransfer planner checkpoint",
    "engine models",
    "distributed kvcache",
    "kernels",
    "client",
    "rpc",
    "text telemetry",
    "config",
    "layout",
    "errors v1 __init__",
]
LEVELS = {name: level for level, line in enumerate(IMPORT_ORDER) for name in line.split()}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


SOURCES = {
    module_name(path): path.read_text()
    for path in sorted(PACKAGE.rglob("*.py"))
    if "_pb2" not in path.name
}


def package_of(module):
    return module.partition(".")[0]


def imported_modules(source):
    """The modules of splitserve that some code imports, in functions and for types too."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            names.add(node.module)
            names.update(f"{node.module}.{alias.name}" for alias in node.names)
    ours = {name.removeprefix("splitserve.") for name in names if name.startswith("splitserve.")}
    return {name for name in ours if name in SOURCES or package_of(name) == "v1"}


IMPORTS = {module: imported_modules(source) for module, source in SOURCES.items()}


def upward_imports(imports):
    return [
        f"{module} imports {imported}"
        for module, all_imported in imports.items()
        for imported in sorted(all_imported)
        if package_of(imported) != package_of(module)
        and LEVELS[package_of(imported)] <= LEVELS[package_of(module)]
    ]


def test_packages_import_only_those_below_them():
    assert {package_of(module) for module in SOURCES} == set(LEVELS)
    assert upward_imports(IMPORTS) == []


def test_an_upward_or_sideways_import_is_found_even_inside_a_function():
    imports = {
        "engine.step": imported_modules("def f():\n    from splitserve.executor import runner"),
        "router.service": imported_modules("import splitserve.gateway.app"),
    }
    assert upward_imports(imports) == [
        "engine.step imports executor.runner",
        "router.service imports gateway.app",
    ]


def test_no_modules_import_each_other_in_a_circle():
    try:
        TopologicalSorter(IMPORTS).prepare()
    except CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))


def test_only_ranks_need_torch():
    packages = {"engine", "planner", "gateway", "router", "prefill", "decode", "rpc", "cli", "text"}
    modules = [module for module in SOURCES if package_of(module) in packages]
    modules += ["worker.run", "worker.preflight", "kvcache.manager", "kernels.select", "client"]
    names = ", ".join(f"splitserve.{module}".removesuffix(".__init__") for module in modules)
    program = f"import sys, {names}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_only_the_engine_knows_the_scheduler():
    """A simulated replica takes the engine's place, so it drives the scheduler too."""
    outsiders = [module for module in SOURCES if package_of(module) != "engine"]
    outsiders.remove("simulation.replica")
    assert [module for module in outsiders if "engine.scheduler" in IMPORTS[module]] == []
    assert [module for module in outsiders if re.search(r"\._?scheduler\b", SOURCES[module])] == []


def test_serving_code_does_not_know_the_backends():
    """Benchmarks, `doctor`, `kernels compile` and `up` are about backends, and may name them."""
    backend_module = re.compile(r"kernels\.(cpu|reference|gpu)\.(?!devices$)")
    exempt = {"kernels", "bench", "launch", "cli"}
    found = [
        f"{module} imports {imported}"
        for module, all_imported in IMPORTS.items()
        for imported in all_imported
        if package_of(module) not in exempt and backend_module.match(imported)
    ]
    assert found == []
