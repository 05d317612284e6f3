"""Against the real llama-server, on loopback."""

import shutil
import socket
from contextlib import contextmanager

import numpy as np
import pytest

from logitproof import api
from logitproof.errors import InputError
from tests.engines.servers.programs import running
from tests.headlines import verdicts
from tests.tiny import TEMPLATE, free_port, places, rewrite_gguf, write_checkpoint

pytestmark = pytest.mark.slow
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + TEMPLATE
Q4_0_CACHE = ["-fa", "on", "-ctk", "q4_0", "-ctv", "q4_0"]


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
    with running(command, port, "/health") as url:
        yield url


@pytest.mark.parametrize("type_name", ["f32", "q4_0"])
def test_a_sound_server_passes_for_what_it_shows(checkpoint, converted, type_name):
    with serving(converted(type_name)) as url:
        result = api.verify(converted(type_name), source=checkpoint, engine=url + "/v1/")
    assert verdicts(result) == "engine: pass; file: pass"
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


def test_a_server_of_another_file_is_the_wrong_model(tmp_path, converted, ids_file):
    api.convert(write_checkpoint(tmp_path / "a", seed=1), tmp_path / "weights.gguf")
    api.convert(write_checkpoint(tmp_path / "b", hidden_size=32), tmp_path / "shape.gguf")
    with serving(converted()) as url:
        for path in (tmp_path / "weights.gguf", tmp_path / "shape.gguf", converted("q8_0")):
            assert [each[:2] for each in places(api.verify(path, engine=url, prompts=ids_file))] == [
                ("engine", "wrong_model")
            ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--override-kv", "tokenizer.ggml.add_bos_token=bool:true"], "bos"),
        (["--override-kv", "tokenizer.ggml.pre=str:gpt-2"], "pretokenizer"),
        (["--override-kv", "tokenizer.ggml.eos_token_id=int:300"], "eos"),
        (["--override-kv", "tokenizer.ggml.eot_token_id=int:3"], "eos"),
        (["--ignore-eos"], "eos"),
        (["--chat-template", "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"], "chat_template"),
    ],
)
def test_its_tokenizer_stops_and_template_are_asked_for_their_own_results(converted, ids_file, options, cause):
    with serving(converted(), *options) as url:
        assert places(api.verify(converted(), engine=url, prompts=ids_file)) == [("engine", cause, None)]


@pytest.fixture(scope="module")
def wide_heads(tmp_path_factory):
    """A quantized cache needs heads of at least 32 values."""
    folder = tmp_path_factory.mktemp("heads")
    api.convert(write_checkpoint(folder / "m", head_dim=32), folder / "m.gguf")
    return folder / "m.gguf"


def test_a_quantized_cache_passes_only_once_it_is_stated(wide_heads, ids_file):
    with serving(wide_heads, *Q4_0_CACHE) as url:
        unstated, too_fine, stated = (
            api.verify(wide_heads, engine=url, prompts=ids_file, cache_type=each) for each in (None, "f16", "q4_0")
        )
    assert (unstated.verdict, too_fine.verdict, stated.verdict) == ("inconclusive", "fail", "pass")
    assert "A q4_0 cache would do that" in unstated.inconclusive_because
    assert "--cache-type" in unstated.inconclusive_because
    assert "The q4_0 KV cache" in str(stated.summary)
    assert "engine" not in [each.blame for each in stated.warnings]


@pytest.mark.parametrize(("cache", "base"), [([], "45000"), (Q4_0_CACHE, "500")], ids=["f16", "q4_0"])
def test_a_known_fault_is_named_before_any_cache_is_thought_of(wide_heads, ids_file, cache, base):
    with serving(wide_heads, *cache, "--rope-freq-base", base) as url:
        result = api.verify(wide_heads, engine=url, prompts=ids_file)
    assert [each.cause for each in result.findings] == ["rope_base"]


@pytest.mark.parametrize(("type_name", "size", "is_within_limit"), [("f32", 0.1, False), ("q8_0", 0.035, True)])
def test_noise_on_q_and_k_does_not_pass_as_a_quantized_cache(
    tmp_path, wide_heads, ids_file, type_name, size, is_within_limit
):
    api.convert(wide_heads.with_suffix(""), path := tmp_path / "m.gguf", type=type_name)
    random = np.random.default_rng(0)
    names = [f"blk.{layer}.attn_{kind}.weight" for layer in (0, 1) for kind in "qk"]
    tensors = dict.fromkeys(names, lambda values: values + random.normal(0, size * values.std(), values.shape))
    with serving(rewrite_gguf(path, tmp_path / "noisy.gguf", None, tensors)) as url:
        result = api.verify(path, engine=url, prompts=ids_file)
    assert (result.verdict, result.metrics["engine.worst_share_of_limit"] < 1) == ("inconclusive", is_within_limit)


def test_a_stop_that_the_server_lost_is_found(tmp_path, converted, ids_file):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {"tokenizer.ggml.eot_token_id": 3})
    with serving(path) as url:
        assert api.verify(path, engine=url, prompts=ids_file).verdict == "pass"
    with serving(path, "--override-kv", "tokenizer.ggml.eot_token_id=int:2") as url:
        (found,) = api.verify(path, engine=url, prompts=ids_file).findings
    assert (found.blame, found.cause) == ("engine", "eos")
    assert "goes on after '<note>' (3)" in found.detail


@pytest.mark.parametrize(
    ("template", "options", "shown"),
    [
        (WITH_TOOLS, [], None),
        (TEMPLATE, ["--no-jinja"], None),
        (WITH_TOOLS, ["--chat-template", TEMPLATE], '{"type": "function"'),
        (WITH_TOOLS, ["--no-jinja"], "requires --jinja"),
        (TEMPLATE.replace("m.content", "m.content ~ none"), [], "None"),
    ],
    ids=["tools", "no tools to render", "tools left out", "tools refused", "the file's own template"],
)
def test_its_prompts_are_held_to_those_of_transformers(tmp_path, converted, ids_file, template, options, shown):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    with serving(path, *options) as url:
        result = api.verify(path, source=path, engine=url, prompts=ids_file)
    assert (places(result), result.warnings) == ([("engine", "chat_template", None)] if shown else [], [])
    assert all(shown in each.detail for each in result.findings)


def test_a_server_with_a_draft_model_gets_a_verdict(converted, ids_file):
    draft = ["-md", converted(), "-td", "1", "--spec-type", "draft-simple", "--spec-draft-p-min", "0"]
    with serving(converted(), *draft) as url:
        result = api.verify(converted(), engine=url, prompts=ids_file)
    assert result.verdict == "pass"
    assert "speculative decoding" in str(result.not_checked)
    with serving(converted(), *draft, "--rope-freq-base", "1000") as url:
        assert [each.cause for each in api.verify(converted(), engine=url, prompts=ids_file).findings] == ["rope_base"]


def test_the_api_key_comes_from_the_environment(converted, ids_file, monkeypatch):
    with serving(converted(), "--api-key", "open-sesame") as url:
        with pytest.raises(InputError, match="LLAMA_API_KEY"):
            api.verify(converted(), engine=url, prompts=ids_file)
        monkeypatch.setenv("LLAMA_API_KEY", "open-sesame\n")
        assert api.verify(converted(), engine=url, prompts=ids_file).verdict == "pass"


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
