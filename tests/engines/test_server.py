"""Against the real llama-server, on loopback."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import pytest

from logitproof import api
from logitproof.errors import InputError
from tests.tiny import free_port, places, write_checkpoint


@contextmanager
def serving(path, *options):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on the PATH")
    port = free_port()
    command = [
        "llama-server",
        *(["-m", path] if path else []),
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-t",
        "1",
        "-np",
        "1",
        *options,
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            # A server of several models stops its own processes first.
            server.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("type_name", ["f32", "q4_0"])
def test_a_sound_server_passes_for_what_it_shows(checkpoint, converted, type_name):
    with serving(converted(type_name)) as url:
        result = api.verify(converted(type_name), source=checkpoint, engine=url + "/v1/")
    assert result.headline == "engine: pass; file: pass"
    assert any("100 likeliest tokens" in line for line in result.not_checked)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--rope-freq-base", "1000"], "rope_base"),
        (["--rope-scaling", "linear", "--rope-scale", "2"], "rope_scaling"),
        (["--override-kv", "llama.attention.layer_norm_rms_epsilon=float:0.001"], "norm_epsilon"),
    ],
)
def test_a_wrong_option_is_named(converted, ids_file, options, cause):
    with serving(converted(), *options) as url:
        result = api.verify(converted(), engine=url, prompts=ids_file)
    assert [(found.blame, found.cause) for found in result.findings] == [("engine", cause)]


def test_a_server_of_another_file_is_the_wrong_model(tmp_path, converted, ids_file):
    api.convert(write_checkpoint(tmp_path / "a", seed=1), tmp_path / "weights.gguf")
    api.convert(write_checkpoint(tmp_path / "b", hidden_size=32), tmp_path / "shape.gguf")
    with serving(converted()) as url:
        for path in (tmp_path / "weights.gguf", tmp_path / "shape.gguf", converted("q8_0")):
            assert [each[:2] for each in places(api.verify(path, engine=url, prompts=ids_file))] == [
                ("engine", "wrong_model")
            ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--override-kv", "tokenizer.ggml.add_bos_token=bool:true"], "bos"),
        (["--override-kv", "tokenizer.ggml.pre=str:gpt-2"], "pretokenizer"),
        (["--chat-template", "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"], "chat_template"),
    ],
)
def test_its_tokenizer_and_template_are_asked_for_their_own_results(converted, ids_file, options, cause):
    with serving(converted(), *options) as url:
        assert places(api.verify(converted(), engine=url, prompts=ids_file)) == [("engine", cause, None)]


@pytest.fixture(scope="module")
def wide_heads(tmp_path_factory):
    """A quantized cache needs heads of at least 32 values."""
    folder = tmp_path_factory.mktemp("heads")
    api.convert(write_checkpoint(folder / "m", head_dim=32), folder / "m.gguf")
    return folder / "m.gguf"


@pytest.mark.slow
def test_a_quantized_cache_passes_with_its_cost_and_hides_no_wrong_base(wide_heads, ids_file):
    cache = ["-fa", "on", "-ctk", "q4_0", "-ctv", "q4_0"]
    with serving(wide_heads, *cache) as url:
        result = api.verify(wide_heads, engine=url, prompts=ids_file)
    assert result.verdict == "pass"
    assert any(each.blame == "engine" and "q4_0" in each.detail and each.kl > 0 for each in result.warnings)
    with serving(wide_heads, *cache, "--rope-freq-base", "500") as url:
        assert [each.cause for each in api.verify(wide_heads, engine=url, prompts=ids_file).findings] == ["rope_base"]


@pytest.mark.slow
def test_the_api_key_comes_from_the_environment(converted, ids_file, monkeypatch):
    with serving(converted(), "--api-key", "open-sesame") as url:
        with pytest.raises(InputError, match="LLAMA_API_KEY"):
            api.verify(converted(), engine=url, prompts=ids_file)
        monkeypatch.setenv("LLAMA_API_KEY", "open-sesame\n")
        assert api.verify(converted(), engine=url, prompts=ids_file).verdict == "pass"


@pytest.mark.slow
def test_one_of_several_models_is_chosen_by_name(tmp_path, converted, ids_file):
    for name, type_name in (("exact", "f32"), ("small", "q4_0")):
        shutil.copy(converted(type_name), tmp_path / f"{name}.gguf")
    with serving(None, "--models-dir", tmp_path, "--offline") as url:
        assert api.verify(tmp_path / "small.gguf", engine=url, prompts=ids_file).verdict == "pass"
        assert api.verify(converted(), engine=f"{url}#exact", prompts=ids_file).verdict == "pass"
        assert api.verify(converted(), engine=f"{url}#small", prompts=ids_file).findings[0].cause == "wrong_model"
        with pytest.raises(InputError, match="name one after the address"):
            api.verify(converted(), engine=url, prompts=ids_file)


def test_a_wrong_address_is_an_error_and_no_verdict(converted):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(InputError, match="did not answer"):
            api.verify(converted(), engine=f"http://{address}")
        with pytest.raises(InputError, match="no user, password") as refusal:
            api.verify(converted(), engine=f"http://me:secret@{address}")
    assert "secret" not in str(refusal.value)
