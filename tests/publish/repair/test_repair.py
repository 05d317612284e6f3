import json
import re
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from gguf import GGUFValue, GGUFValueType

from logitproof import api
from logitproof.contract.planting.cases import planted_files
from logitproof.formats.files import sha256_file
from logitproof.formats.gguf_cursor import InnerArray
from logitproof.formats.gguf_reader import read_gguf
from logitproof.publish.repair import repair as repairing
from logitproof.publish.repair.repair import CHANGES_KEY, INPUT_KEY
from logitproof.verify.file import leg
from logitproof.verify.settings import VerifySettings
from tests.tiny import TEMPLATE, assigned, quantized, rewrite_gguf, write_checkpoint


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


def test_a_family_without_a_reference_is_mended_from_a_gguf(tmp_path, granite):
    _, exact = granite
    tensors = {"blk.0.ffn_up.weight": lambda values: 2 * values}
    broken = rewrite_gguf(exact, tmp_path / "broken.gguf", {"granite.logit_scale": 1.0}, tensors)
    assert api.repair(broken, tmp_path / "out.gguf", source=exact).verdict == "pass"
    assert contents(tmp_path / "out.gguf") == contents(exact)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "tensors", "causes"),
    [
        (
            {"granite.rope.freq_base": 1e4, "tokenizer.ggml.pre": "gpt-2"},
            {"blk.0.ffn_up.weight": assigned(5, 3.0), "blk.1.attn_q.weight": None},
            ["pretokenizer", "rope_base", "tensor_corrupt", "tensor_missing"],
        ),
        ({}, {f"blk.{layer}.attn_output.weight": np.transpose for layer in (0, 1)}, ["transposed"]),
        ({}, {f"blk.{layer}.ffn_norm.weight": None for layer in (0, 1)}, ["tensor_missing"]),
    ],
    ids=["keys and single tensors", "transposed in every block", "lost in every block"],
)
def test_a_family_without_a_reference_is_mended_from_its_checkpoint(
    tmp_path, granite, short_prompts, keys, tensors, causes
):
    source, exact = granite
    changed = rewrite_gguf(exact, tmp_path / "broken.gguf", keys, tensors)
    report = api.repair(changed, out := tmp_path / "out.gguf", source=source).as_dict()
    assert (report["verdict"], sorted(report["repaired"])) == ("pass", causes)
    assert contents(out) == contents(exact)
    assert read_gguf(out).metadata["granite.rope.freq_base"] == read_gguf(exact).metadata["granite.rope.freq_base"]


def test_the_weights_are_compared_before_and_after_all_rounds_and_the_prompts_run_once(
    tmp_path, checkpoint, converted, short_prompts, monkeypatch
):
    spies = [Mock(wraps=getattr(*each)) for each in ((leg, "compare_weights"), (repairing, "run_legs"))]
    monkeypatch.setattr(leg, "compare_weights", spies[0])
    monkeypatch.setattr(repairing, "run_legs", spies[1])
    # The lost tensor hides the other faults from the first round.
    tensors = {"blk.0.ffn_up.weight": assigned(5, 3.0), "blk.1.attn_v.weight": None}
    broken = rewrite_gguf(converted(), tmp_path / "broken.gguf", {"tokenizer.ggml.pre": "gpt-2"}, tensors)
    assert api.repair(broken, tmp_path / "out.gguf", source=checkpoint).verdict == "pass"
    assert [each.call_count for each in spies] == [2, 1]


@pytest.fixture
def short_prompts(monkeypatch, ids_file):
    """The built-in prompts take most of a repair's time, and decide nothing in these tests."""
    settings = partial(VerifySettings, prompts=str(ids_file))
    monkeypatch.setattr(repairing, "VerifySettings", settings)


def trained(values, share=0.05):
    return values + share * values.std() * np.random.default_rng(0).normal(size=values.shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("type_name", "pattern", "update"),
    [
        ("q8_0", r"blk.*(attn|ffn)_(?!norm)", trained),
        ("f32", "output.weight", trained),
        ("q8_0", "blk.*ffn_(?!norm)", lambda values: trained(values, 3.0)),
    ],
    ids=["every matrix", "only the head", "far from the base"],
)
def test_a_fine_tune_is_not_turned_into_its_base(
    tmp_path, checkpoint, converted, short_prompts, type_name, pattern, update
):
    names = [name for name in read_gguf(converted()).tensors if re.match(pattern, name)]
    tuned = rewrite_gguf(
        converted(type_name), tmp_path / "m.gguf", {"llama.rope.freq_base": 1e4}, dict.fromkeys(names, update)
    )
    with pytest.raises(api.LogitproofError, match=r"is another model .* may be its fine-tune"):
        api.repair(tuned, tmp_path / "out.gguf", source=checkpoint)
    assert not (tmp_path / "out.gguf").exists()
    report = api.repair(tuned, tmp_path / "out.gguf", source=checkpoint, keep="unknown,tensor_corrupt").as_dict()
    assert (report["repaired"], contents(tmp_path / "out.gguf")) == (["rope_base"], contents(tuned))


@pytest.mark.parametrize("damage", [np.zeros_like, lambda values: trained(values, 9.0)], ids=["zeros", "noise"])
def test_one_ruined_tensor_is_no_fine_tune(tmp_path, checkpoint, converted, short_prompts, damage):
    broken = rewrite_gguf(converted("q8_0"), tmp_path / "m.gguf", tensors={"blk.0.ffn_up.weight": damage})
    assert api.repair(broken, tmp_path / "out.gguf", source=checkpoint).verdict == "pass"
    assert contents(tmp_path / "out.gguf") == contents(converted("q8_0"))


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"llama.vision.block_count": 3}, {}], ids=["Ollama's", "stray"])
def test_a_damaged_tensor_of_an_image_encoder_is_mended_and_none_is_removed(tmp_path, converted, short_prompts, keys):
    encoder = {f"v.blk.{n}.attn_q.weight": np.random.default_rng(n).normal(size=(8, 8)) for n in range(3)}
    parent = rewrite_gguf(converted(), tmp_path / "parent.gguf", keys, encoder)
    damaged = rewrite_gguf(parent, tmp_path / "m.gguf", tensors={"v.blk.1.attn_q.weight": assigned(0, 0)})
    assert api.repair(damaged, tmp_path / "out.gguf", source=parent).as_dict()["repaired"] == ["tensor_corrupt"]
    assert contents(tmp_path / "out.gguf") == contents(parent)


DELIBERATE = {
    "chat_template": {"tokenizer.chat_template": "Mine. " + TEMPLATE, "tokenizer.chat_template.tool_use": "Tools."},
    "rope_base": {"llama.rope.freq_base": 1e4},
    "norm_epsilon": {"llama.attention.layer_norm_rms_epsilon": 0.25},
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["chat_template", "rope_base"])
def test_a_kept_cause_is_left_alone_and_the_others_are_mended(tmp_path, checkpoint, converted, short_prompts, cause):
    keys = {key: value for own in DELIBERATE.values() for key, value in own.items()}
    broken = rewrite_gguf(converted(), tmp_path / "m.gguf", keys)
    result = api.repair(broken, tmp_path / "out.gguf", source=checkpoint, keep=cause)
    report = result.as_dict()
    assert (result.exit_code, report["left"], set(report["repaired"])) == (0, [cause], DELIBERATE.keys() - {cause})
    found = {key: value for key, value in read_gguf(tmp_path / "out.gguf").metadata.items() if "repair" not in key}
    assert found == read_gguf(converted()).metadata | DELIBERATE[cause]


def test_keep_takes_only_causes(tmp_path, checkpoint, converted):
    with pytest.raises(api.LogitproofError, match="did you mean 'chat_template'"):
        api.repair(converted(), tmp_path / "out.gguf", source=checkpoint, keep="template")


def test_keys_of_every_form_survive(tmp_path, checkpoint, converted, short_prompts):
    inner = InnerArray(GGUFValue([2**40], GGUFValueType.ARRAY, GGUFValueType.UINT64))
    own = {
        "my.nested": GGUFValue([inner], GGUFValueType.ARRAY, GGUFValueType.ARRAY),
        "my.empty": GGUFValue([], GGUFValueType.ARRAY, GGUFValueType.STRING),
        "general.alignment": GGUFValue(64, GGUFValueType.UINT32),
    }
    broken = rewrite_gguf(converted(), tmp_path / "m.gguf", own | DELIBERATE["rope_base"])
    result = api.repair(broken, tmp_path / "out.gguf", source=checkpoint)
    assert read_gguf(tmp_path / "out.gguf").fields.items() >= own.items()
    # llama.cpp reads no nested array, and only the publisher can decide to drop it.
    assert (result.as_dict()["repaired"], [each.remedy for each in result.findings]) == (
        ["rope_base"],
        ["Remove my.nested."],
    )


@pytest.mark.parametrize(
    "slip",
    [
        {"keys": {"general.type": None}},
        {"keys": {"general.quantization_version": GGUFValue(2, GGUFValueType.INT32)}},
        {"tensors": {"blk.0.ffn_up.weight": lambda values: values * np.float32(1 + 2**-23)}},
    ],
    ids=["lost key", "retyped key", "last bit"],
)
def test_a_change_that_is_not_reported_keeps_the_old_output(
    tmp_path, checkpoint, converted, short_prompts, monkeypatch, slip
):
    check = repairing.require_rest_unchanged

    def after_a_slip(before, after, *reported):
        check(before, rewrite_gguf(after, tmp_path / "slipped.gguf", **slip), *reported)

    monkeypatch.setattr(repairing, "require_rest_unchanged", after_a_slip)
    (out := tmp_path / "out.gguf").write_text("old")
    with pytest.raises(api.LogitproofError, match="did not mean to change"):
        api.repair(rewrite_gguf(converted(), tmp_path / "m.gguf", DELIBERATE["rope_base"]), out, source=checkpoint)
    assert out.read_text() == "old"
