import json

import numpy as np
import pytest

from logitproof import api
from logitproof.contract.planting.cases import planted_files
from logitproof.formats.files import sha256_file
from logitproof.formats.gguf_reader import read_gguf
from logitproof.publish.repair.repair import CHANGES_KEY, INPUT_KEY
from tests.tiny import assigned, quantized, rewrite_gguf, write_checkpoint


def contents(path):
    return {name: (tensor.type, tensor.raw().tobytes()) for name, tensor in read_gguf(path).tensors.items()}


@pytest.mark.slow
def test_every_planted_fault_of_a_file_is_repaired_or_is_the_engines(tmp_path):
    left = {}
    for planted in planted_files("llama", 0):
        result = api.repair(planted.path, tmp_path / "out.gguf", source=planted.draft.source)
        report = result.as_dict()
        assert report["legs"]["file"] == "pass", planted.planters
        left |= {found.cause: found.blame for found in result.findings}
        assert report["left"] == [found.cause for found in result.findings]
    assert left == {"activation": "engine"}


def unpermuted(rows):
    return rows.reshape(4, -1, 2, rows.shape[-1]).swapaxes(1, 2).reshape(rows.shape)


@pytest.mark.parametrize("source_type", [None, "bf16"], ids=["checkpoint", "gguf"])
def test_misplaced_rows_are_moved_and_not_quantized_again(tmp_path, checkpoint, converted, source_type):
    exact = read_gguf(converted()).tensors
    swapped = {f"blk.{layer}.ffn_up.weight": exact[f"blk.{1 - layer}.ffn_up.weight"].rows() for layer in (0, 1)}
    changed = rewrite_gguf(converted(), tmp_path / "f32.gguf", tensors={"blk.1.attn_q.weight": unpermuted, **swapped})
    # Our quantizer would not give these bytes again, because it lacks the importance matrix.
    importance = {name: np.linspace(0.1, 9, each.shape[-1]) for name, each in exact.items() if name.startswith("blk")}
    sound, broken = (
        quantized(x, tmp_path / f"{n}.gguf", "q4_0", importance) for n, x in enumerate((converted(), changed))
    )
    source = converted(source_type) if source_type else checkpoint
    report = api.repair(broken, tmp_path / "out.gguf", source=source).as_dict()
    assert (report["verdict"], sorted(report["repaired"])) == ("pass", ["rope_pairing", "tensor_swapped"])
    assert contents(tmp_path / "out.gguf") == contents(sound) != contents(broken)


def test_only_what_is_wrong_changes_and_the_change_is_recorded(tmp_path, checkpoint, converted):
    keys = {"llama.rope.freq_base": 1e4, "general.license": "mit"}
    tensors = {"blk.0.ffn_up.weight": assigned(5, 3.0), "blk.1.attn_v.weight": None}
    digest = sha256_file(broken := rewrite_gguf(converted("q8_0"), tmp_path / "broken.gguf", keys, tensors))
    report = api.repair(broken, out := tmp_path / "out.gguf", source=checkpoint, folder=tmp_path / "result").as_dict()
    assert (report["verdict"], report["left"], sha256_file(broken)) == ("pass", [], digest)
    assert contents(out) == contents(converted("q8_0"))
    record = {CHANGES_KEY: report["changes"], INPUT_KEY: [digest], "general.license": "mit"}
    assert read_gguf(out).metadata == read_gguf(converted("q8_0")).metadata | record
    assert "In blk.0.ffn_up.weight, quantized 1 of 96 rows again as Q8_0." in report["changes"]
    assert json.loads((tmp_path / "result" / "manifest.json").read_text())["changes"] == report["changes"]


def test_a_sound_file_is_copied(tmp_path, checkpoint, converted):
    report = api.repair(converted("q4_0"), tmp_path / "out.gguf", source=checkpoint).as_dict()
    assert (report["verdict"], report["repaired"], report["left"]) == ("pass", [], [])
    assert sha256_file(tmp_path / "out.gguf") == sha256_file(converted("q4_0"))


def test_the_input_is_never_overwritten(checkpoint, converted):
    with pytest.raises(api.LogitproofError, match="is an input"):
        api.repair(converted("q4_0"), converted("q4_0"), source=checkpoint)


def test_a_file_is_not_turned_into_another_model(tmp_path, converted):
    other = write_checkpoint(tmp_path / "other", seed=1)
    with pytest.raises(api.LogitproofError, match="another model"):
        api.repair(converted("q4_0"), tmp_path / "out.gguf", source=other)
    assert not (tmp_path / "out.gguf").exists()


def test_a_family_without_a_reference_is_mended_from_a_gguf_and_says_what_a_checkpoint_cannot_do(tmp_path, granite):
    source, exact = granite
    tensors = {"blk.0.ffn_up.weight": lambda values: 2 * values}
    broken = rewrite_gguf(exact, tmp_path / "broken.gguf", {"granite.logit_scale": 1.0}, tensors)
    assert api.repair(broken, tmp_path / "out.gguf", source=exact).verdict == "pass"
    assert contents(tmp_path / "out.gguf") == contents(exact)
    result = api.repair(broken, tmp_path / "out.gguf", source=source)
    assert result.exit_code == 1
    assert all("Give a GGUF" in result.as_dict()["reasons"][found.cause] for found in result.findings)
