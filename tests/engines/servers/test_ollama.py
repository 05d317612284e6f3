"""Against the real Ollama, on loopback and with its cloud features off."""

import shutil
import time

import pytest

from logitproof import api
from logitproof.engines.servers.connection import Connection, ServerRefusal
from logitproof.engines.servers.ollama import OllamaServer
from logitproof.errors import EngineError, InputError, LoadError
from tests.engines.servers.programs import running, settings_for, verify_loaded
from tests.engines.servers.stand_ins import Refused, standing_in
from tests.headlines import verdicts
from tests.tiny import as_architecture, free_port, rewrite_gguf, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on the PATH")
    home, port = tmp_path_factory.mktemp("ollama"), free_port()
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_HOST": f"127.0.0.1:{port}"}
    with running(["ollama", "serve"], port, "/api/version", OLLAMA_NO_CLOUD="1", **own) as address:
        yield address


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    api.kit(folder := tmp_path_factory.mktemp("kit"), models=["qwen3", "gemma3", "smollm2", "llama-rope-parameters"])
    return folder


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    text = "The clerk counted the crates on the quay twice, and wrote the second count in the ledger."
    return write_jsonl(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", {"text": text})


def causes(result):
    return [(each.blame, each.cause) for each in result.findings]


def names(url):
    return [each.id for each in settings_for(url).recognized().listed]


def test_qwen3_passes(url, kit, prompts):
    result = verify_loaded(url, kit / "qwen3-f32.gguf", source=kit / "qwen3", prompts=prompts)
    assert verdicts(result) == "engine: pass; file: pass"
    assert f"ran on Ollama 0.24.0 at {url}" in result.headline


def test_its_window_for_gemma3_is_one_key_too_long(url, kit, prompts):
    result = verify_loaded(url, kit / "gemma3-f32.gguf", prompts=prompts)
    assert causes(result) == [("engine", "sliding_window")]
    assert "window is 9 keys" in result.findings[0].detail


def test_its_converter_is_judged_with_the_checkpoint_as_the_model(url, kit, prompts):
    assert causes(verify_loaded(url, kit / "llama-rope-parameters", prompts=prompts)) == [("engine", "rope_base")]
    assert ("engine", "pretokenizer") in causes(verify_loaded(url, kit / "smollm2", prompts=prompts))


def test_a_lost_system_prompt_is_found_and_the_remedy_mends_it(url, kit, prompts):
    path, connection = kit / "smollm2-f32.gguf", settings_for(url).recognized().connection
    with settings_for(url).serving(path) as served:
        (found,) = api.verify(path, engine=f"{url}#{served.model}", prompts=prompts).findings
        assert (found.cause, "SYSTEM" in found.remedy) == ("chat_template", True)
        assert "leaves out the template's default system prompt" in found.detail
        system = found.detail.partition("system\\n")[2].partition("<|im_end|>")[0]
        connection.send("POST", "/api/create", {"model": "mended", "from": served.model, "system": system})
    try:
        assert api.verify(path, engine=f"{url}#Mended", prompts=prompts).verdict == "pass"
        assert names(url) == ["mended:latest"]
        with pytest.raises(InputError, match="serves mended:latest; name one"):
            api.verify(path, engine=f"{url}#other", prompts=prompts)
    finally:
        connection.send("DELETE", "/api/delete", {"model": "mended"})


@pytest.mark.parametrize("model", ["qwen3-f32.gguf", "qwen3"])
def test_a_quantized_model_is_neither_the_float_file_nor_the_checkpoint(url, kit, prompts, model):
    result = verify_loaded(url, kit / "qwen3-q4_0.gguf", kit / model, prompts=prompts)
    assert causes(result) == [("engine", "wrong_model")]


def test_a_refused_model_is_no_crash_and_does_not_stay(url, converted, tmp_path):
    path = as_architecture(converted(), tmp_path / "m.gguf", "not-invented-yet")
    with pytest.raises(LoadError, match="Ollama refuses it"), settings_for(url).serving(path):
        pass
    assert not names(url)


def test_a_model_is_unloaded_when_it_is_removed(url, kit):
    connection = settings_for(url).recognized().connection
    with settings_for(url).serving(kit / "qwen3-f32.gguf") as served:
        assert served.model.encode() in connection.send("GET", "/api/ps")
    deadline = time.monotonic() + 60
    while served.model.encode() in connection.send("GET", "/api/ps"):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("status", "said"), [(404, "model not found"), (503, "server busy"), (500, "model requires more system memory")]
)
def test_a_passing_trouble_does_not_make_a_model_unsupported(converted, status, said):
    class Troubled:
        routes = []  # noqa: RUF012

        def __getattr__(self, route):
            return lambda **_: {}

        def api_generate(self, **_):
            raise Refused(status, said)

    with standing_in(Troubled()) as address:
        server = OllamaServer(Connection(address, 5), [], None)
        server._upload = str
        with pytest.raises(ServerRefusal, match=said), server.serving(converted()):
            pass


def test_a_file_that_llama_cpp_turns_down_is_refused_and_a_panic_is_a_crash(url, kit, converted, tmp_path):
    incomplete = rewrite_gguf(converted(), tmp_path / "a.gguf", None, {"blk.1.attn_q.weight": None})
    with pytest.raises(LoadError, match="attn_q"), settings_for(url).serving(incomplete):
        pass
    # Ollama's own engine does not look for a missing tensor before it uses it.
    incomplete = rewrite_gguf(kit / "qwen3-f32.gguf", tmp_path / "b.gguf", None, {"blk.1.attn_q.weight": None})
    with pytest.raises(EngineError, match="Ollama crashes on it"), settings_for(url).serving(incomplete):
        pass
