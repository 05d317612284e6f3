import json
import math
import shutil

import gguf
import numpy as np
import pytest

from logitproof import api
from logitproof.errors import InputError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.safetensors_reader import read_safetensors
from tests.stand_in_hub import files_in, serving
from tests.tiny import CONFIG, LLAMA3_ROPE, TEMPLATE, edit_json, rewrite_gguf, split_gguf, write_checkpoint

WIDE = 2**21
FAULTS = {
    "tokenizer.ggml.eos_token_id": 5,
    "tokenizer.chat_template": TEMPLATE.replace("assistant", "model"),
    "llama.rope.freq_base": 10000.0,
}


def causes(result):
    return sorted(each.cause for each in result.findings)


def widened(shape):
    return [WIDE if size == CONFIG["intermediate_size"] else size for size in shape]


def write_wide_gguf(small, out):
    """Writes the header of the model with a far wider FFN, and leaves its weights as a hole. Returns its length."""
    file, writer = read_gguf(small), gguf.GGUFWriter(out, "llama")
    for key, field in list(file.fields.items())[1:]:
        value = WIDE if key == "llama.feed_forward_length" else field.value
        writer.add_key_value(key, value, field.type, field.sub_type)
    # A real vocabulary takes megabytes too.
    writer.add_array("general.tags", [f"tag {number}" for number in range(10**5)])
    shapes = {name: widened(each.shape) for name, each in file.tensors.items()}
    for name, shape in shapes.items():
        writer.add_tensor_info(name, shape, np.dtype(np.float32), 4 * math.prod(shape))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_ti_data_to_file, writer.close):
        step()
    header = out.stat().st_size
    with out.open("r+b") as stream:
        stream.truncate(header + -header % 32 + sum(4 * math.prod(shape) for shape in shapes.values()))
    return header


def write_wide_checkpoint(small, out):
    shutil.copytree(small, out)
    edit_json(out / "config.json", intermediate_size=WIDE)
    entries, end = {}, 0
    for each in read_safetensors(out / "model.safetensors"):
        shape = widened(each.shape)
        entries[each.name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    header = json.dumps(entries).encode()
    with (out / "model.safetensors").open("wb") as stream:
        stream.truncate(stream.write(len(header).to_bytes(8, "little") + header) + end)
    return out


@pytest.mark.slow
def test_three_faults_are_named_in_gigabytes_of_which_only_the_header_is_read(tmp_path, checkpoint, converted):
    header = write_wide_gguf(rewrite_gguf(converted(), tmp_path / "small.gguf", FAULTS), wide := tmp_path / "wide.gguf")
    source = write_wide_checkpoint(checkpoint, tmp_path / "source")
    hub = {"owner/repo": {"m-Q4_K_M.gguf": wide, "m-Q8_0.gguf": b""}, "owner/model": files_in(source)}
    with serving(hub, tmp_path / "cache") as served:
        result = api.verify("owner/repo:Q4_K_M", source="owner/model", headers_only=True)
    assert (causes(result), result.exit_code) == (["chat_template", "eos", "rope_base"], 1)
    assert result.headline == "engine: not checked; file: fail; weights: not checked"
    assert wide.stat().st_size > 3 * 10**9
    assert 10**6 < header <= served["m-Q4_K_M.gguf"] <= served.total() <= header + 10**6
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.suffix in (".gguf", ".safetensors")]


def test_a_sound_header_never_passes_and_no_weight_is_read(tmp_path, checkpoint, converted):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", tensors={"blk.0.ffn_up.weight": lambda each: each * np.nan})
    result = api.verify(path, source=checkpoint, headers_only=True, folder=tmp_path / "result")
    assert (result.verdict, result.exit_code, result.findings) == ("inconclusive", 3, [])
    assert result.as_dict()["inconclusive_because"].startswith("The weights")
    manifest = json.loads((tmp_path / "result" / "manifest.json").read_text(encoding="utf-8"))
    hashed = [each["name"] for files in manifest["inputs"].values() for each in files]
    assert (manifest["key"], "config.json" in hashed, {"m.gguf", "model.safetensors"} & {*hashed}) == (
        None,
        True,
        set(),
    )


@pytest.mark.slow
def test_shards_and_rope_factors_are_read_with_the_users_token(tmp_path, monkeypatch):
    source = write_checkpoint(tmp_path / "source", shards=2, rope_scaling=LLAMA3_ROPE)
    api.convert(source, sound := tmp_path / "sound.gguf")
    (folder := tmp_path / "release").mkdir()
    split_gguf(sound, folder / "m-F32.gguf")
    rewrite_gguf(sound, folder / "m-flat.gguf", tensors={"rope_freqs.weight": np.ones_like})
    rewrite_gguf(sound, folder / "m-lost.gguf", tensors={"blk.1.ffn_up.weight": None})
    rewrite_gguf(sound, folder / "m-headless.gguf", tensors={"output.weight": None})
    (folder / "m-cut.gguf").write_bytes(sound.read_bytes()[:-1])
    (folder / "m-empty.gguf").touch()
    hub = {"owner/repo": files_in(folder), "owner/model": files_in(source)}
    with serving(hub, tmp_path / "cache", token="secret"):
        monkeypatch.setenv("HF_TOKEN", "secret")
        result = api.verify("owner/repo", source="owner/model", engine="none", headers_only=True)
    files = result.as_dict()["files"]
    assert {each["name"]: [each["verdict"], *(found["cause"] for found in each["findings"])] for each in files} == {
        "m-F32-00001-of-00002.gguf": ["inconclusive"],
        "m-cut.gguf": ["fail", "metadata"],
        "m-empty.gguf": ["fail", "metadata"],
        "m-flat.gguf": ["fail", "rope_scaling"],
        "m-headless.gguf": ["inconclusive"],
        "m-lost.gguf": ["fail", "tensor_missing"],
    }
    assert any(line.startswith("In m-headless.gguf: Weights that only the source") for line in result.not_checked)
    assert result.headline.endswith("weights: not checked")


def test_a_server_that_ignores_ranges_is_refused(tmp_path, converted):
    with (
        serving({"owner/repo": {"m.gguf": converted().read_bytes()}}, tmp_path, ranges=False),
        pytest.raises(InputError, match="does not send the range"),
    ):
        api.verify("owner/repo", headers_only=True)


@pytest.mark.parametrize(
    "header", [b"[]", b"{", b'{"a": 1}', b'{"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}']
)
def test_a_source_with_a_broken_header_is_refused(tmp_path, checkpoint, converted, header):
    files = files_in(checkpoint) | {"model.safetensors": len(header).to_bytes(8, "little") + header}
    with serving({"owner/model": files}, tmp_path), pytest.raises(InputError, match=r"model\.safetensors"):
        api.verify(converted(), source="owner/model", headers_only=True)


def test_a_checkpoint_is_refused(checkpoint):
    with pytest.raises(InputError, match="is a checkpoint"):
        api.verify(checkpoint, headers_only=True)


def test_without_built_in_steps_it_says_that_settings_were_not_judged(tmp_path, granite):
    source, path = granite
    changed = rewrite_gguf(path, tmp_path / "m.gguf", {"tokenizer.ggml.eos_token_id": 5})
    with serving({"owner/repo": {"m.gguf": changed}, "owner/model": files_in(source)}, tmp_path / "cache"):
        result = api.verify("owner/repo", source="owner/model", engine="none", headers_only=True)
    assert causes(result) == ["eos"]
    assert any(line.startswith("The settings and the tensors' shapes") for line in result.not_checked)


def test_an_adapter_is_refused_as_the_source(tmp_path, converted):
    (tmp_path / "adapter_config.json").write_text("{}", encoding="utf-8")
    with pytest.raises(InputError, match="name its base model"):
        api.verify(converted(), source=tmp_path, headers_only=True)
