"""Runs a chart's pods as containers, with what a kubelet would take from their specs."""

import contextlib
import os
import subprocess
from itertools import count

from splitserve.kernels.sizes import parse_bytes
from tests.containers.project import docker
from tests.support.chart import command_of, is_selected

_SUBNET = "10.214.0"
_FIRST_HOST = 10
_GET = "import sys, urllib.request as web; web.urlopen(sys.argv[1], timeout=float(sys.argv[2]))"


class Pod:
    def __init__(self, name, address, template):
        self.name = name
        self.address = address
        self.spec = template["spec"]
        (self.container,) = self.spec["containers"]

    def passes(self, probe_name):
        probe = self.container.get(probe_name)
        if probe is None:
            return True
        if "exec" in probe:
            command = probe["exec"]["command"]
        else:
            ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
            request = probe["httpGet"]
            url = f"http://{self.address}:{ports[request['port']]}{request['path']}"
            command = ["python", "-c", _GET, url, str(probe["timeoutSeconds"])]
        return not subprocess.run(
            ["docker", "exec", self.name, *command], capture_output=True
        ).returncode

    def delete(self):
        """Returns the exit code after the pod's hook, SIGTERM and its grace period."""
        if hook := self.container.get("lifecycle", {}).get("preStop"):
            docker("exec", self.name, *hook["exec"]["command"])
        docker("stop", f"--time={self.spec.get('terminationGracePeriodSeconds', 30)}", self.name)
        return int(docker("wait", self.name))


class Pods(contextlib.ExitStack):
    """A Service's name leads to the addresses of all the pods that it selects."""

    def __init__(self):
        super().__init__()
        self._network = f"splitserve-pods-{os.getpid()}"
        self._hosts = count(_FIRST_HOST)
        self._services = []
        docker("network", "create", "--internal", f"--subnet={_SUBNET}.0/24", self._network)
        self.callback(docker, "network", "rm", self._network)

    def install(self, objects, host_paths):
        """Returns each Deployment's pods. `host_paths` stand in for the volumes that they name."""
        self._services += [each for each in objects if each["kind"] == "Service"]
        return {
            each["metadata"]["name"]: [
                self._start(each, host_paths) for _ in range(each["spec"]["replicas"])
            ]
            for each in objects
            if each["kind"] == "Deployment"
        }

    def _start(self, deployment, host_paths):
        host = next(self._hosts)
        template = deployment["spec"]["template"]
        pod = Pod(f"{self._network}-{host}", f"{_SUBNET}.{host}", template)
        variables = {
            each["name"]: each.get("value", pod.address) for each in pod.container.get("env", [])
        }
        aliases = [
            f"--network-alias={service['metadata']['name']}"
            for service in self._services
            if is_selected(template, service["spec"]["selector"])
        ]
        program, *arguments = command_of(pod.container, variables)
        docker(
            "run",
            "--detach",
            f"--name={pod.name}",
            f"--network={self._network}",
            f"--ip={pod.address}",
            *aliases,
            *(f"--env={name}={value}" for name, value in variables.items()),
            *_security_flags(pod),
            *_limit_flags(pod),
            *_volume_flags(pod, host_paths),
            f"--entrypoint={program}",
            pod.container["image"],
            *arguments,
        )
        self.callback(docker, "rm", "--force", pod.name)
        return pod


def _security_flags(pod):
    user = pod.spec["securityContext"]
    security = pod.container["securityContext"]
    return [
        f"--user={user['runAsUser']}:{user['runAsGroup']}",
        f"--read-only={security['readOnlyRootFilesystem']}",
        f"--security-opt=no-new-privileges:{not security['allowPrivilegeEscalation']}",
        *(f"--cap-drop={name}" for name in security["capabilities"]["drop"]),
    ]


def _limit_flags(pod):
    limits = pod.container["resources"].get("limits")
    if not limits:
        return []
    return [f"--cpus={limits['cpu']}", f"--memory={parse_bytes(limits['memory'] + 'B')}"]


def _volume_flags(pod, host_paths):
    return [
        f"--volume={host_paths[mount['name']]}:{mount['mountPath']}"
        if mount["name"] in host_paths
        else f"--tmpfs={mount['mountPath']}:exec,mode=1777"
        for mount in pod.container.get("volumeMounts", [])
    ]
