import json

import pytest
from typer.testing import CliRunner

from logitproof import api
from logitproof.cli.commands import app
from logitproof.errors import InputError
from logitproof.formats.traces import read_trace, write_trace
from tests.tiny import write_checkpoint


@pytest.fixture(scope="module")
def wide_heads(tmp_path_factory):
    """A quantized cache needs heads of at least 32 values."""
    folder = tmp_path_factory.mktemp("heads")
    api.convert(write_checkpoint(folder / "m", head_dim=32), folder / "m.gguf")
    return folder / "m.gguf"


@pytest.mark.slow
def test_llama_cpp_is_run_with_the_stated_cache(wide_heads, ids_file):
    command = ["verify", str(wide_heads), "--cache-type", "Q8_0", "--prompts", str(ids_file), "--json"]
    result = json.loads(CliRunner().invoke(app, command).stdout)
    assert result["verdict"] == "pass"
    assert "The q8_0 KV cache" in str(result["summary"])


def test_a_traces_cache_is_stated_unless_the_trace_says_otherwise(tmp_path, wide_heads, ids_file):
    api.trace(wide_heads, tmp_path / "plain.npz", prompts=ids_file, taps="logits")
    assert "The q8_0 KV cache" in str(api.verify(wide_heads, engine=tmp_path / "plain.npz", cache_type="q8_0").summary)
    trace = read_trace(tmp_path / "plain.npz")
    write_trace(tmp_path / "f16.npz", trace.token_ids, {"logits": trace.entries["logits"].read()}, cache_type="f16")
    assert api.verify(wide_heads, engine=tmp_path / "f16.npz", cache_type="f16").verdict == "pass"
    with pytest.raises(InputError, match="contradicts"):
        api.verify(wide_heads, engine=tmp_path / "f16.npz", cache_type="q8_0")


@pytest.mark.parametrize(
    ("engine", "cache_type", "message"),
    [
        ("none", "q8_0", "means nothing for --engine none"),
        ("numpy", "f32", "means nothing for --engine numpy"),
        ("llamacpp", "q80", "did you mean 'q8_0'"),
        ("llamacpp", "q8_0", "cannot keep a q8_0 KV cache"),
    ],
)
def test_a_cache_type_that_cannot_apply_is_refused(checkpoint, converted, ids_file, engine, cache_type, message):
    with pytest.raises(InputError, match=message):
        api.verify(converted(), source=checkpoint, engine=engine, cache_type=cache_type, prompts=ids_file)


@pytest.mark.slow
def test_an_encoder_has_no_cache_to_state(tmp_path, family_checkpoint, ids_file):
    api.convert(family_checkpoint("bert"), tmp_path / "bert.gguf")
    with pytest.raises(InputError, match="has no KV cache"):
        api.verify(tmp_path / "bert.gguf", cache_type="q8_0", prompts=ids_file)
