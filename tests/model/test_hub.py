import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from logitproof import api
from logitproof.errors import InputError
from logitproof.formats.conf import read_conf
from logitproof.formats.files import sha256_file
from logitproof.model.hub import Pin, download_model, fetch_pinned
from logitproof.model.hub_names import HubName
from tests.headlines import verdicts
from tests.stand_in_hub import point_client_at, serving
from tests.tiny import free_port, split_gguf, write_checkpoint

PIN = read_conf("model", "smollm2-135m")["hub"]


def test_a_changed_file_is_fetched_again(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    expected = PIN["files"]["config.json"]
    fetch_pinned(Pin(**PIN | {"files": {"config.json": expected}}), tmp_path)
    assert sha256_file(tmp_path / "config.json") == expected


def test_a_file_with_another_hash_is_not_kept(tmp_path):
    with pytest.raises(InputError, match="is pinned"):
        fetch_pinned(Pin(**PIN | {"files": {"config.json": PIN["files"]["README.md"]}}), tmp_path)
    assert list(tmp_path.iterdir()) == []


class Refusing(BaseHTTPRequestHandler):
    """Answers as the Hub does, with the error that the repository is named after."""

    def do_GET(self):
        code = self.path.partition("owner/")[2].partition("/")[0].partition("?")[0]
        self.send_response(403 if code == "GatedRepo" else 404)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_at(tmp_path, monkeypatch):
    return lambda port: point_client_at(monkeypatch, port, tmp_path / "cache")


@pytest.mark.parametrize(
    ("code", "message"),
    [("GatedRepo", "it is gated"), ("RevisionNotFound", "no such revision"), ("RepoNotFound", "no such repository")],
)
def test_each_refusal_of_the_hub_is_named(tmp_path, hub_at, code, message):
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            hub_at(server.server_port)
            with pytest.raises(InputError, match=message):
                download_model(HubName(f"owner/{code}", "v2"))
            with pytest.raises(InputError, match=message):
                fetch_pinned(Pin(**PIN | {"repository": f"owner/{code}"}), tmp_path)
        finally:
            server.shutdown()


@pytest.mark.slow
def test_a_hub_that_does_not_answer_is_named(hub_at):
    hub_at(free_port())
    with pytest.raises(InputError, match="the Hub cannot be reached"):
        download_model(HubName("owner/model"))


@pytest.mark.slow
def test_only_the_named_shards_are_fetched_and_they_open_again_offline(tmp_path, hub_at, converted, ids_file):
    split_gguf(converted("q8_0"), tmp_path / "m-Q8_0.gguf")
    files = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("m-*")}
    with serving(
        {"owner/repo": files | {"m-F32.gguf": converted().read_bytes(), "m-Q2_K.gguf": b""}}, tmp_path / "cache"
    ):
        result = api.verify("hf.co/owner/repo:Q8_0", source="owner/repo/m-F32.gguf", prompts=ids_file)
    assert (verdicts(result), len(files)) == ("engine: pass; file: pass", 2)
    assert len(list((tmp_path / "cache").rglob("*.gguf"))) == 3
    hub_at(free_port())
    assert api.open_model("owner/repo:q8_0").layers == 2


def test_a_checkpoints_shards_are_those_that_its_index_names(tmp_path):
    source = write_checkpoint(tmp_path / "m", shards=2)
    files = {path.name.replace("model-", "weights[a]-"): path.read_bytes() for path in source.iterdir()}
    files["model.safetensors.index.json"] = files["model.safetensors.index.json"].replace(b"model-", b"weights[a]-")
    files["modules.json"] = json.dumps([{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]).encode()
    files |= dict.fromkeys(("2_Dense/config.json", "2_Dense/model.safetensors", "tekken.json"), b"{}")
    with serving(
        {"owner/repo": files | dict.fromkeys(("model-old.safetensors", "consolidated.safetensors"), b"")},
        tmp_path / "cache",
    ):
        folder, _ = download_model(HubName("owner/repo"))
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()} == files.keys()
    assert api.open_model(folder).layers == 2
