"""Loading by name, from a stand-in for the Hugging Face hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from splitserve.checkpoint.folder import open_checkpoint
from tests.support.checkpoints import edit_config

MODEL_NAME = "org/tiny"
COMMIT = "a" * 40
FIND_SCRIPT = """
import sys
from splitserve.errors import UserError
from splitserve.checkpoint.hub import find_checkpoint
try:
    print(find_checkpoint(sys.argv[1]).fingerprint)
except UserError as error:
    print(error)
"""


class FakeHub(ThreadingHTTPServer):
    """It publishes one folder as MODEL_NAME."""

    def __init__(self, folder, client_home):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.folder = folder
        # A request for any of these names gets a 404.
        self.withheld = set()
        self.fetched = set()
        self._client_environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(client_home),
            "HF_HUB_CACHE": str(client_home / "cache"),
        }

    def find(self, name=MODEL_NAME):
        """Returns the checkpoint's fingerprint, or the error.

        The search runs in a new process, as the hub's client reads its variables on import.
        """
        command = [sys.executable, "-c", FIND_SCRIPT, name]
        return subprocess.check_output(command, env=self._client_environment, text=True).strip()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, _, _ = self.path.partition("?")
        _, _, name = path.rpartition("/")
        if MODEL_NAME not in path or name in self.server.withheld:
            self.send_error(404)
            return
        body = self.body_for(path, name)
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def body_for(self, path, name):
        files = list(self.server.folder.iterdir())
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": file.name}
                for file in files
            ]
            return json.dumps(entries).encode()
        if path.startswith("/api/"):
            siblings = [{"rfilename": file.name} for file in files]
            return json.dumps({"id": MODEL_NAME, "sha": COMMIT, "siblings": siblings}).encode()
        self.server.fetched.add(name)
        return (self.server.folder / name).read_bytes()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints["v3"], tmp_path / "published")
    (folder / "modeling_deepseek.py").write_text("raise SystemExit")
    with FakeHub(folder, client_home=tmp_path / "home") as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_an_interrupted_download_is_finished_later_and_then_needs_no_network(hub):
    fingerprint = open_checkpoint(hub.folder).fingerprint
    last_shard = max(hub.folder.glob("*.safetensors"))
    hub.withheld = {last_shard.name}
    assert "could not be fetched" in hub.find()

    hub.withheld = set()
    assert hub.find() == fingerprint
    assert "tokenizer.json" in hub.fetched
    assert "modeling_deepseek.py" not in hub.fetched

    hub.withheld = {file.name for file in hub.folder.iterdir()} | {"main"}
    assert hub.find() == fingerprint


@pytest.mark.full
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_config(hub.folder, model_type="mamba")
    assert "'mamba'" in hub.find()
    assert hub.fetched == {"config.json"}


@pytest.mark.full
def test_an_unknown_name_is_explained(hub):
    assert "org/other is not a folder here and could not be fetched" in hub.find("org/other")
