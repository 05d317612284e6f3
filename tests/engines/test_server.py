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
from tests.tiny import free_port, write_checkpoint


@contextmanager
def serving(path, *options):
    if not shutil.which("llama-server"):
        pytest.skip("llama-server is not on the PATH")
    port = free_port()
    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-np", "1", *options]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.mark.parametrize("type_name", ["f32", "q4_0"])
def test_a_sound_server_passes_for_what_it_shows(checkpoint, converted, type_name):
    with serving(converted(type_name)) as url:
        result = api.verify(converted(type_name), source=checkpoint, engine=url + "/v1/")
    assert result.headline == "engine: pass; file: pass"
    assert any("100 likeliest tokens" in line for line in result.not_checked)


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


def test_a_server_of_other_weights_fails_and_one_of_another_shape_is_refused(tmp_path, converted, ids_file):
    api.convert(write_checkpoint(tmp_path / "a", seed=1), tmp_path / "a.gguf")
    api.convert(write_checkpoint(tmp_path / "b", hidden_size=32), tmp_path / "b.gguf")
    with serving(converted()) as url:
        assert api.verify(tmp_path / "a.gguf", engine=url, prompts=ids_file).verdict == "fail"
        with pytest.raises(InputError, match="serves another model"):
            api.verify(tmp_path / "b.gguf", engine=url, prompts=ids_file)


def test_a_wrong_address_is_an_error_and_no_verdict(converted):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(InputError, match="did not answer"):
            api.verify(converted(), engine=f"http://{address}")
        with pytest.raises(InputError, match="no user, password") as refusal:
            api.verify(converted(), engine=f"http://me:secret@{address}")
    assert "secret" not in str(refusal.value)
