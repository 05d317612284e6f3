import json
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import gguf
import pytest
from huggingface_hub import constants, hf_api

from logitproof import api
from logitproof.errors import InputError
from logitproof.formats.conf import read_conf
from logitproof.formats.files import sha256_file
from logitproof.formats.gguf_reader import read_gguf
from logitproof.model.hub import Pin, download_model, fetch_pinned
from logitproof.model.hub_names import HubName
from tests.headlines import verdicts
from tests.tiny import free_port, write_checkpoint

PIN = read_conf("model", "smollm2-135m")["hub"]
COMMIT = "5e" * 20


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
    def point(port):
        endpoint = f"http://127.0.0.1:{port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        for name, value in (("ENDPOINT", endpoint), ("HUGGINGFACE_CO_URL_TEMPLATE", template)):
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)

    return point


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


def serving(files):
    """A Hub with one repository, which holds these files."""

    class Repository(Refusing):
        def do_GET(self):
            path = unquote(self.path.partition("?")[0])
            listing = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            info = {"id": "owner/repo", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            body = (
                files[path.split("/", 5)[5]]
                if "/resolve/" in path
                else json.dumps(listing if "/tree/" in path else info).encode()
            )
            self.send_response(200)
            for name, value in (
                ("X-Repo-Commit", COMMIT),
                ("ETag", sha256(body).hexdigest()),
                ("Content-Length", len(body)),
            ):
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    return HTTPServer(("127.0.0.1", 0), Repository)


@pytest.mark.slow
def test_only_the_named_shards_are_fetched_and_they_open_again_offline(tmp_path, hub_at, converted, ids_file):
    writer = gguf.GGUFWriter(tmp_path / "m-Q8_0.gguf", "llama", split_max_tensors=11)
    file = read_gguf(converted("q8_0"))
    for key, field in list(file.fields.items())[1:]:
        writer.add_key_value(key, field.value, field.type, field.sub_type)
    for name, tensor in file.tensors.items():
        writer.add_tensor(
            name, tensor.raw().reshape(*tensor.shape[:-1], -1), raw_dtype=gguf.GGMLQuantizationType[tensor.type]
        )
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    files = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("m-*")}
    with serving(files | {"m-F32.gguf": converted().read_bytes(), "m-Q2_K.gguf": b""}) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            hub_at(server.server_port)
            result = api.verify("hf.co/owner/repo:Q8_0", source="owner/repo/m-F32.gguf", prompts=ids_file)
        finally:
            server.shutdown()
    assert (verdicts(result), len(files)) == ("engine: pass; file: pass", 2)
    assert len(list((tmp_path / "cache").rglob("*.gguf"))) == 3
    assert api.open_model("owner/repo:q8_0").layers == 2


def test_a_checkpoints_shards_are_those_that_its_index_names(tmp_path, hub_at):
    source = write_checkpoint(tmp_path / "m", shards=2)
    files = {path.name.replace("model-", "weights[a]-"): path.read_bytes() for path in source.iterdir()}
    files["model.safetensors.index.json"] = files["model.safetensors.index.json"].replace(b"model-", b"weights[a]-")
    files["modules.json"] = json.dumps([{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}]).encode()
    files |= dict.fromkeys(("2_Dense/config.json", "2_Dense/model.safetensors", "tekken.json"), b"{}")
    with serving(files | dict.fromkeys(("model-old.safetensors", "consolidated.safetensors"), b"")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            hub_at(server.server_port)
            folder, _ = download_model(HubName("owner/repo"))
        finally:
            server.shutdown()
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()} == files.keys()
    assert api.open_model(folder).layers == 2
