"""A Compose project on the engine that `docker` talks to, which may be on another network."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "compose"
# The project publishes no port, so that it can run beside a user's own.
OVERRIDES = "services: {router: {ports: !reset []}, gateway: {ports: !reset []}}"
# This runs in the gateway's container, and joins its own input and output to the gateway.
TUNNEL = """
import os, socket, threading
gateway = socket.create_connection(("127.0.0.1", 8000))
def send():
    while data := os.read(0, 65536):
        gateway.sendall(data)
    os._exit(0)
threading.Thread(target=send, daemon=True).start()
with open(1, "wb") as output:
    while data := gateway.recv(65536):
        output.write(data)
        output.flush()
"""


def docker(*arguments):
    return subprocess.check_output(["docker", *arguments], text=True).strip()


def inspect(container):
    return json.loads(docker("inspect", container))[0]


class Project(contextlib.ExitStack):
    """Leaving the `with` block removes its containers, networks and volumes."""

    def __init__(self, folder, variables):
        super().__init__()
        self.name = f"splitserve-check-{os.getpid()}"
        self.network = f"{self.name}_default"
        overrides = folder / "overrides.yaml"
        overrides.write_text(OVERRIDES)
        program = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
        files = [f"--file={FOLDER / 'compose.yaml'}", f"--file={overrides}"]
        self._command = [*program, f"--project-name={self.name}", "--progress=quiet", *files]
        inherited = {name: value for name, value in os.environ.items() if "SPLITSERVE" not in name}
        self._variables = inherited | variables
        self.callback(self.compose, "down", "--volumes", "--timeout=0")

    def compose(self, *arguments):
        command = [*self._command, *map(str, arguments)]
        return subprocess.check_output(command, env=self._variables, text=True)

    def containers(self, *services):
        return self.compose("ps", "--all", "--quiet", *services).split()

    def address_of(self, container):
        return inspect(container)["NetworkSettings"]["Networks"][self.network]["IPAddress"]

    def open_tunnel(self):
        """Returns a local URL that leads to the gateway."""
        return self.enter_context(tunnel_to(*self.containers("gateway")))


@contextlib.contextmanager
def tunnel_to(gateway):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=_accept, args=[listener, gateway], daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def _accept(listener, gateway):
    command = ["docker", "exec", "--interactive", gateway, "python", "-c", TUNNEL]
    with contextlib.suppress(OSError):
        while True:
            connection, _ = listener.accept()
            with connection:
                subprocess.Popen(command, stdin=connection, stdout=connection)
