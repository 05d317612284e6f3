import os
import re
import resource
import signal
import subprocess
import time
from random import Random

import numpy as np
import pytest

from logitproof import api
from logitproof.contract.planting import checkpoints
from logitproof.contract.planting.configs import random_config
from logitproof.evidence.database import open_store
from logitproof.families import MODEL_TYPES
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.importance import read_importance
from logitproof.publish.settings import CALIBRATION_TEXT
from tests.tiny import LOGITPROOF, needs_program, write_checkpoint


def types_of(path):
    return {name: tensor.type for name, tensor in read_gguf(path).tensors.items()}


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Its rows suit every type. The FFNs add almost nothing, so bytes are wasted on them."""

    def mute_ffns(weights):
        for name in (name for name in weights if "down_proj" in name):
            weights[name] *= 1e-3

    folder = tmp_path_factory.mktemp("uneven") / "source"
    return write_checkpoint(folder, hidden_size=256, intermediate_size=256, change=mute_ffns)


@pytest.fixture(scope="module")
def made(uneven):
    outputs = {"recipe": uneven.with_name("recipe.txt"), "save_imatrix": uneven.with_name("imatrix.gguf")}
    api.convert(uneven, uneven.with_name("bf16.gguf"), type="bf16")
    return api.quantize(uneven, uneven.with_name("out.gguf"), like="q4_k_m", chunks=6, **outputs).as_dict()


def test_bytes_go_where_they_buy_most(uneven, made):
    out = uneven.with_name("out.gguf")
    assert (made["verdict"], made["types"], made["bytes"]) == ("pass", types_of(out), out.stat().st_size)
    assert made["bytes"] <= made["preset_bytes"]
    assert made["kl"] < made["preset_kl"] / 2
    assert 0.5 < made["predicted_kl"] / made["kl"] < 2
    tensors = read_gguf(out).tensors
    assert tensors["blk.0.ffn_up.weight"].nbytes < tensors["blk.0.attn_q.weight"].nbytes / 1.4
    assert api.quality(out, source=uneven, chunks=6).as_dict()["files"][0]["kl"] == pytest.approx(made["kl"], 1e-3)


@pytest.mark.slow
@needs_program("llama-quantize")
def test_llama_quantize_follows_the_recipe(tmp_path, uneven, made):
    given = ["--imatrix", uneven.with_name("imatrix.gguf"), "--tensor-type-file", uneven.with_name("recipe.txt")]
    subprocess.run(["llama-quantize", *given, uneven.with_name("bf16.gguf"), tmp_path / "q.gguf", "Q4_K_M"], check=True)
    assert types_of(tmp_path / "q.gguf") == made["types"]


@pytest.mark.slow
@needs_program("llama-imatrix")
@pytest.mark.parametrize("form", ["gguf", "dat"])
def test_llamacpps_importance_matrix_is_like_ours_and_can_be_used(tmp_path, uneven, made, form):
    source, theirs = uneven.with_name("bf16.gguf"), tmp_path / f"imatrix.{form}"
    options = ["-f", CALIBRATION_TEXT, "-c", "64", "--chunks", "6", "-t", "1", "--output-format", form, "-o", theirs]
    subprocess.run(["llama-imatrix", "-m", source, *options], check=True, capture_output=True)
    ours = read_importance(uneven.with_name("imatrix.gguf"))
    read = read_importance(theirs)
    assert len(read) == 14
    for name, values in read.items():
        assert np.linalg.norm(values.ravel() - ours[name].ravel()) < 0.05 * np.linalg.norm(values), name
    report = api.quantize(source, tmp_path / "out.gguf", like="q4_k_m", chunks=2, imatrix=theirs).as_dict()
    assert (report["verdict"], report["kl"] < report["preset_kl"]) == ("pass", True)


def test_a_size_that_cannot_be_reached_is_refused_with_the_least_that_can(tmp_path, checkpoint):
    with pytest.raises(api.LogitproofError, match="the least size is") as refusal:
        api.quantize(checkpoint, tmp_path / "out.gguf", size="1K", chunks=1)
    least = int(re.findall(r"the least size is (\d+)", str(refusal.value))[0])
    with pytest.raises(api.LogitproofError, match=f"the least size is {least}"):
        api.quantize(checkpoint, tmp_path / "out.gguf", size=least - 1, chunks=1)
    assert list(tmp_path.iterdir()) == []
    assert api.quantize(checkpoint, tmp_path / "out.gguf", size=least, chunks=1).verdict == "pass"
    assert least - 256 < (tmp_path / "out.gguf").stat().st_size <= least


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_family_is_quantized_within_its_size(tmp_path, family_checkpoint, model_type):
    api.convert(source := family_checkpoint(model_type), tmp_path / "q8_0.gguf", type="q8_0")
    size = int(0.85 * (tmp_path / "q8_0.gguf").stat().st_size)
    report = api.quantize(source, tmp_path / "out.gguf", size=size, chunks=2).as_dict()
    assert (report["verdict"], 0.95 * size < report["bytes"] <= size) == ("pass", True)


@pytest.mark.slow
def test_experts_that_no_token_reached_get_a_type_and_are_counted(tmp_path):
    config = {"model_type": "mixtral", "num_local_experts": 48, "num_experts_per_tok": 1, "num_hidden_layers": 1}
    sizes = {"hidden_size": 256, "intermediate_size": 32, "max_position_embeddings": 32}
    source = checkpoints.write_checkpoint(
        tmp_path / "source", random_config("mixtral", Random(0), True) | config | sizes, 0
    )
    report = api.quantize(source, tmp_path / "out.gguf", like="iq4_xs", chunks=1).as_dict()
    assert report["verdict"] == "pass"
    assert any(re.match(r"No token reached \d+ of the experts' matrices", line) for line in report["summary"])


def test_the_preset_is_written_if_it_wins(tmp_path, checkpoint, monkeypatch):
    def worst(offers, budget):
        return {name: own[0] for name, own in offers.items()}

    monkeypatch.setattr("logitproof.publish.quantize.quantize.allocate", worst)
    result = api.quantize(checkpoint, tmp_path / "out.gguf", like="q8_0", chunks=2, recipe=tmp_path / "recipe.txt")
    report = result.as_dict()
    assert "the preset Q8_0 itself" in result.headline
    assert report["kl"] == report["preset_kl"] < report["recipe_kl"]
    assert set(types_of(tmp_path / "out.gguf").values()) == {"F32", "Q8_0"}
    assert {line.rpartition("=")[2] for line in (tmp_path / "recipe.txt").read_text().split()} == {"q8_0"}


def test_a_text_of_ones_own_must_have_a_part_to_hold_out(tmp_path, checkpoint):
    (text := tmp_path / "text.txt").write_text(CALIBRATION_TEXT.read_text()[:100])
    with pytest.raises(api.LogitproofError, match="too few for 2 chunks"):
        api.quantize(checkpoint, tmp_path / "out.gguf", like="q5_0", text=text)
    summary = api.quantize(checkpoint, tmp_path / "out.gguf", like="q5_0", text=CALIBRATION_TEXT, chunks=3).as_dict()
    assert "fitted on 192 tokens, and measured in llama.cpp on 64 others" in summary["summary"][0]


@pytest.mark.slow
def test_a_full_disk_leaves_no_file(tmp_path, uneven, made):
    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (made["bytes"] - 1000,) * 2)

    command = [LOGITPROOF, "quantize", uneven.with_name("bf16.gguf"), "--like", "q4_k_m", "--chunks", "1"]
    outputs = ["--out", tmp_path / "out.gguf", "--recipe", tmp_path / "recipe.txt"]
    environment = os.environ | {"LOGITPROOF_HOME": str(tmp_path / "home")}
    open_store(tmp_path / "home")
    done = subprocess.run(
        [*command, *outputs], preexec_fn=fill_the_disk, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, [path.name for path in tmp_path.iterdir()]) == (2, ["home"]), done.stderr


@pytest.mark.slow
def test_ctrl_c_leaves_no_file(tmp_path, uneven):
    command = [LOGITPROOF, "quantize", uneven, "--like", "q4_k_m", "--out", tmp_path / "out.gguf"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        while process.poll() is None and not any(tmp_path.rglob("exact.gguf")):
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
    assert (process.returncode, list(tmp_path.iterdir())) == (130, [])


@pytest.mark.slow
def test_below_four_bits_types_are_used_that_verify_cannot_vouch_for(tmp_path, uneven):
    result = api.quantize(uneven, tmp_path / "out.gguf", like="iq3_s", chunks=1)
    assert (result.verdict, (tmp_path / "out.gguf").exists()) == ("inconclusive", True)
    assert any(line.startswith("Damage to single IQ") for line in result.not_checked)
