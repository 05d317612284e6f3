import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants, hf_api

from logitproof.errors import InputError
from logitproof.formats.conf import read_conf
from logitproof.formats.files import sha256_file
from logitproof.model.hub import Pin, download_model, fetch_pinned
from logitproof.model.hub_names import HubName
from tests.tiny import free_port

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


def test_a_hub_that_does_not_answer_is_named(hub_at):
    hub_at(free_port())
    with pytest.raises(InputError, match="the Hub cannot be reached"):
        download_model(HubName("owner/model"))
