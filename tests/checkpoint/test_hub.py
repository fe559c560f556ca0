"""Loading by name, from a stand-in for the Hugging Face hub on loopback."""

import contextlib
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
from tests.support.folder_edits import add_an_adapter

MODEL_NAME = "org/tiny"
COMMIT = "a" * 40
TOKEN = "made-up"
FIND_SCRIPT = """
import sys
from splitserve.errors import UserError
from splitserve.checkpoint.hub import find_checkpoint
from splitserve.config import HubConfig
try:
    checkpoint = find_checkpoint(sys.argv[1], hub=HubConfig(*sys.argv[2:]))
    print(checkpoint.fingerprint, *checkpoint.remarks)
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
        # If this is set, a request for a file gets this status unless it has the right token.
        self.gate_status = None
        # These are the files that were asked for in full.
        self.fetched = set()
        self.requests = []
        self._cache = client_home / "cache"
        self._client_environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(client_home),
            "HF_HUB_CACHE": str(self._cache),
            "HF_TOKEN": "",
        }

    def forget(self, *names):
        """Leaves the cache as a program that wanted none of these files would have."""
        (model,) = self._cache.glob("models--*")
        shutil.rmtree(model / "trees")
        for name in names:
            path = model / "snapshots" / COMMIT / name
            path.resolve().unlink()
            path.unlink(missing_ok=True)
        self.fetched.clear()

    def find(self, name=MODEL_NAME, settings=(), **variables):
        """Returns the checkpoint's fingerprint and remarks, or the error.

        The search runs in a new process, as the hub's client reads its variables on import.
        """
        command = [sys.executable, "-c", FIND_SCRIPT, name, *settings]
        environment = self._client_environment | variables
        return subprocess.check_output(command, env=environment, text=True).strip()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path, _, _ = self.path.partition("?")
        _, _, name = path.partition(f"/{COMMIT}/")
        if MODEL_NAME not in path or name in self.server.withheld:
            self.send_error(404)
            return
        is_admitted = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if self.server.gate_status and "/resolve/" in path and not is_admitted:
            self.send_response(self.server.gate_status)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()
            return
        body = self.body_for(path, name)
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            # This hub ignores Range, as some mirrors do, so a reader of headers hangs up on it.
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body)

    do_HEAD = do_GET

    def body_for(self, path, name):
        files = {
            str(file.relative_to(self.server.folder)): file
            for file in self.server.folder.rglob("*")
            if file.is_file()
        }
        if "/tree/" in path:
            entries = [
                {"type": "file", "path": listed, "size": file.stat().st_size, "oid": file.name}
                for listed, file in files.items()
            ]
            return json.dumps(entries).encode()
        if path.startswith("/api/"):
            siblings = [{"rfilename": listed} for listed in files]
            return json.dumps({"id": MODEL_NAME, "sha": COMMIT, "siblings": siblings}).encode()
        if self.command == "GET" and "Range" not in self.headers:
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

    hub.requests.clear()
    assert hub.find() == fingerprint
    assert hub.requests == []


@pytest.mark.full
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(hub):
    edit_config(hub.folder, model_type="mamba")
    assert "'mamba'" in hub.find()
    assert hub.fetched == {"config.json"}


@pytest.mark.full
def test_an_unknown_name_is_explained(hub):
    assert "org/other is not a folder here and could not be fetched" in hub.find("org/other")


def describe_as_nvfp4(folder):
    settings = {"quantization": {"quant_algo": "NVFP4"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))


# Each key is a part of the error.
FAULTS = {
    "'NVFP4', which is not supported": describe_as_nvfp4,
    "tokenizer.json is missing": lambda folder: (folder / "tokenizer.json").unlink(),
    "it lacks model.layers.4": lambda folder: edit_config(folder, num_hidden_layers=5),
    "holds a PEFT adapter": add_an_adapter,
    "Shards need their": lambda folder: (folder / "model.safetensors.index.json").unlink(),
}


@pytest.mark.full
@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_that_the_small_files_or_the_headers_show_stops_the_download(hub, cause):
    FAULTS[cause](hub.folder)
    assert cause in hub.find()
    assert "config.json" in hub.fetched
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]


@pytest.mark.full
@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_asks_for_its_terms_and_a_token_and_then_loads(hub, status):
    hub.gate_status = status
    refusal = hub.find()
    assert f"Accept its terms at https://huggingface.co/{MODEL_NAME}, and set HF_TOKEN" in refusal
    assert hub.find(HF_TOKEN=TOKEN) == open_checkpoint(hub.folder).fingerprint


@pytest.mark.full
@pytest.mark.parametrize("missing", ["tokenizer.json", "chat_template.jinja"])
def test_a_cached_model_gets_the_text_files_that_it_lacks(hub, missing):
    (hub.folder / "chat_template.jinja").write_text("{{ messages }}")
    fingerprint = hub.find()
    hub.forget(missing)
    assert hub.find() == fingerprint
    assert hub.fetched == {missing}


@pytest.mark.full
def test_offline_a_cached_model_is_served_with_a_remark_unless_it_has_no_tokenizer(hub):
    fingerprint = hub.find()
    hub.forget()
    assert hub.find(HF_HUB_OFFLINE="1").startswith(f"{fingerprint} The cached copy may lack files")
    assert hub.find() == fingerprint
    hub.requests.clear()
    assert hub.find() == fingerprint
    assert hub.requests == []
    hub.forget("tokenizer.json")
    assert "cached copy of org/tiny has no usable tokenizer" in hub.find(HF_HUB_OFFLINE="1")


def test_a_revision_is_fetched_into_the_download_folder_with_its_encoder_file(hub, tmp_path):
    (hub.folder / "encoding").mkdir()
    for name in ("encoding_dsv4.py", "test_encoding_dsv4.py"):
        (hub.folder / "encoding" / name).write_text("raise SystemExit")
    settings = ("v2", tmp_path / "models")
    fingerprint = open_checkpoint(hub.folder).fingerprint
    assert hub.find(settings=settings) == fingerprint
    assert any("/revision/v2" in path for path in hub.requests)
    assert [file.name for file in (tmp_path / "models").rglob("*.py")] == ["encoding_dsv4.py"]
    assert hub.find(settings=settings, HF_HUB_OFFLINE="1") == fingerprint
    assert "could not be fetched" in hub.find(settings=("main", settings[1]), HF_HUB_OFFLINE="1")
