"""Renders the Helm chart."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

CHART = Path(__file__).parents[2] / "deploy/helm/splitserve"
EXAMPLES = {"cpu-demo": CHART / "values.yaml"}
EXAMPLES |= {path.stem: path for path in sorted(CHART.glob("examples/*.yaml"))}


def helm(*arguments):
    if not shutil.which("helm"):
        pytest.skip("needs helm")
    return subprocess.run(
        ["helm", *map(str, arguments)], capture_output=True, text=True, timeout=120
    )


def render(*flags, release="demo"):
    result = helm("template", release, CHART, *flags)
    assert result.returncode == 0, result.stderr
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def pod_templates(objects):
    """Each workload's pod template, by its component."""
    templates = [each["spec"]["template"] for each in objects if each["kind"] == "Deployment"]
    templates += [
        each["spec"]["leaderWorkerTemplate"]["workerTemplate"]
        for each in objects
        if each["kind"] == "LeaderWorkerSet"
    ]
    return {each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in templates}


def is_selected(template, selector):
    return selector.items() <= template["metadata"]["labels"].items()


def command_of(container, variables):
    """Kubernetes puts a variable's value in place of $(NAME)."""
    words = [*container["command"], *container["args"]]
    for name, value in variables.items():
        words = [word.replace(f"$({name})", value) for word in words]
    return words
