"""Loading by name, from a stand-in for the hub on loopback."""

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

COMMIT = "a" * 40
FIND = """
import sys
from splitserve.errors import UserError
from splitserve.checkpoint.hub import find_checkpoint
try:
    print(find_checkpoint(sys.argv[1]).fingerprint())
except UserError as error:
    print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        name = path.rpartition("/")[2]
        if "org/tiny" not in path or name in hub.withheld:
            return self.send_error(404)
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": n, "size": len(d), "oid": n} for n, d in files.items()
            ]
            data = json.dumps(entries).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            data = json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            data = files[name]
            hub.fetched.add(name)
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(checkpoints, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = shutil.copytree(checkpoints["v3"], tmp_path / "published")
        (server.folder / "modeling_deepseek.py").write_text("raise SystemExit")
        server.withheld, server.fetched = set(), set()
        env = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "cache"),
        }
        server.find = lambda name="org/tiny": subprocess.check_output(
            [sys.executable, "-c", FIND, name], env=env, text=True
        ).strip()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_an_interrupted_download_is_finished_later_and_then_needs_no_network(hub):
    hub.withheld = {sorted(hub.folder.glob("*.safetensors"))[-1].name}
    assert "could not be fetched" in hub.find()
    hub.withheld = set()
    assert hub.find() == open_checkpoint(hub.folder).fingerprint()
    assert "tokenizer.json" in hub.fetched and "modeling_deepseek.py" not in hub.fetched
    hub.withheld = {file.name for file in hub.folder.iterdir()} | {"main"}
    assert hub.find() == open_checkpoint(hub.folder).fingerprint()


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_config(hub.folder, model_type="mamba")
    assert "'mamba'" in hub.find() and hub.fetched == {"config.json"}


def test_an_unknown_name_is_explained(hub):
    assert "org/other is not a folder here and could not be fetched" in hub.find("org/other")
