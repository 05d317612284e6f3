import json
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers

from logitproof import api
from logitproof.formats.gguf_reader import read_gguf
from logitproof.publish.chunks import read_long_text, tokenize
from logitproof.publish.settings import QUALITY_TEXT
from tests.tiny import assigned, needs_program, rewrite_gguf, write_checkpoint


def rows_of(*files, **options):
    return api.quality(files, **{"chunks": 4} | options).as_dict()["files"]


def test_the_figures_are_those_of_transformers(tmp_path, checkpoint):
    other = write_checkpoint(tmp_path / "other", change=lambda weights: weights["lm_head.weight"].mul_(1.5))
    api.convert(other, file := tmp_path / "other.gguf")
    report = api.quality(file, source=checkpoint, context=32, chunks=5).as_dict()
    ids = torch.tensor(tokenize(read_gguf(file), read_long_text(QUALITY_TEXT))[0][:160]).view(5, 32)
    load = transformers.AutoModelForCausalLM.from_pretrained
    with torch.no_grad():
        wanted, found = (
            load(each, dtype="float32")(ids).logits[:, 16:31].log_softmax(-1) for each in (checkpoint, other)
        )
    kl = (wanted.exp() * (wanted - found)).sum(-1).numpy()
    perplexities = [float(each.gather(-1, ids[:, 17:, None]).mean().neg().exp()) for each in (wanted, found)]
    (row,) = report["files"]
    assert [report["source_perplexity"], row["perplexity"]] == pytest.approx(perplexities, 1e-3)
    assert [row["kl"], row["kl_median"], row["kl_max"]] == pytest.approx([kl.mean(), np.median(kl), kl.max()], 5e-3)
    assert kl.mean(1).min() < row["kl_interval"][0] < row["kl"] < row["kl_interval"][1] < kl.mean(1).max()
    assert (row["same_top"], row["bytes"], row["bits_per_weight"], row["type"]) == (1, file.stat().st_size, 32, "F32")


@pytest.mark.slow
@needs_program("llama-perplexity")
@pytest.mark.parametrize("adds_bos", [False, True])
def test_the_figures_are_those_of_llama_perplexity(tmp_path, converted, adds_bos):
    keys = {"tokenizer.ggml.add_bos_token": adds_bos}
    source = rewrite_gguf(converted(), tmp_path / "source.gguf", keys)
    file = rewrite_gguf(source, tmp_path / "file.gguf", tensors={"blk.1.attn_v.weight": lambda values: -values})
    shared = ["-f", QUALITY_TEXT, "-c", "64", "--chunks", "4", "-t", "1", "--kl-divergence-base", tmp_path / "base"]
    subprocess.run(["llama-perplexity", "-m", source, *shared], check=True, capture_output=True)
    # The program sometimes exits before its logging thread has printed the last lines.
    tries = (subprocess.check_output(["llama-perplexity", "-m", file, "--kl-divergence", *shared]) for _ in range(20))
    printed = next(each.decode() for each in tries if b"Same top p:" in each)
    theirs = [float(re.findall(rf"{label} *: +(\S+)", printed)[0]) for label in ("Mean +KLD", r"Mean PPL\(Q\)")]
    (row,) = rows_of(file, source=source)
    assert [row["kl"], row["perplexity"]] == pytest.approx(theirs, 2e-3)


def test_weights_only_is_the_kl_of_the_unpacked_weights(tmp_path, converted, granite):
    source, file = converted(), converted("q8_0")
    tensors = {name: each.rows().reshape(each.shape) for name, each in read_gguf(file).tensors.items()}
    unpacked = rewrite_gguf(source, tmp_path / "unpacked.gguf", tensors=tensors)
    own, wanted = (row["kl"] for row in rows_of(file, unpacked, source=source, weights_only=True))
    assert own == pytest.approx(wanted, 1e-3)
    assert rows_of(file, source=source)[0]["kl"] > 1.2 * own
    with pytest.raises(api.LogitproofError, match="leave out --weights-only"):
        rows_of(granite[1], source=granite[1], weights_only=True)


def test_a_family_without_a_reference_is_measured_against_either_kind_of_source(tmp_path, granite):
    source, exact = granite
    file = rewrite_gguf(exact, tmp_path / "file.gguf", {"granite.logit_scale": 1.0})
    (same, one), (_, other) = (rows_of(exact, file, source=each) for each in (source, exact))
    assert same["kl"] < 1e-5 < 0.01 < one["kl"] == pytest.approx(other["kl"], 1e-2)


def test_the_limit_is_a_gate(checkpoint, converted):
    files = [converted("q8_0"), converted("q4_0")]
    fine, coarse = (row["kl"] for row in rows_of(*files, source=checkpoint))
    assert fine < coarse / 10
    results = [api.quality(files, source=checkpoint, chunks=4, max_kl=each) for each in (None, 2 * coarse, 2 * fine)]
    assert [(each.verdict, each.exit_code) for each in results] == [(None, 0), ("pass", 0), ("fail", 1)]
    assert results[2].headline.endswith(": q4_0.gguf")


def test_a_file_that_gives_nan_or_other_ids_does_not_pass(tmp_path, converted):
    broken = rewrite_gguf(converted(), tmp_path / "nan.gguf", tensors={"output_norm.weight": assigned(0, np.nan)})
    other = rewrite_gguf(converted(), tmp_path / "merges.gguf", {"tokenizer.ggml.merges": lambda merges: merges[5:]})
    verdicts = [api.quality(each, source=converted(), chunks=2, max_kl=1e9).verdict for each in (broken, other)]
    assert verdicts == ["fail", "inconclusive"]


@pytest.mark.slow
def test_a_tokenizer_that_is_not_the_checkpoints_does_not_pass(tmp_path, checkpoint, converted):
    def exchanged(tokens):
        return [{"Ā": "ā", "ā": "Ā"}.get(each, each) for each in tokens]

    # The text has neither of these two tokens, so its ids and the KL stay the same.
    scrambled = rewrite_gguf(converted(), tmp_path / "tokens.gguf", {"tokenizer.ggml.tokens": exchanged})
    own_chats = rewrite_gguf(converted(), tmp_path / "chats.gguf", {"tokenizer.chat_template": "{{ messages }}"})
    result = api.quality([scrambled, own_chats], source=checkpoint, chunks=2, max_kl=1e-3).as_dict()
    assert [row["verdict"] for row in result["files"]] == ["inconclusive", "pass"]
    assert result["verdict"] == "inconclusive"
    assert "tokenizer of tokens.gguf differs" in result["inconclusive_because"]


def test_the_table_and_its_plot_are_written(tmp_path, checkpoint, converted):
    file = shutil.copy(converted("q4_0"), tmp_path / "a|b <i>.gguf")
    (row,) = rows_of(file, source=checkpoint, markdown=tmp_path / "card.md", folder=tmp_path / "result")
    assert (tmp_path / "card.md").read_text().splitlines()[2].startswith(r"| a\|b \<i\>.gguf | Q4_0 |")
    assert f"| {row['kl']:.3g} |" in (tmp_path / "card.md").read_text()
    assert (tmp_path / "card-kl.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "result" / "manifest.json").read_text())["inputs"].keys() == {
        "model",
        "files",
        "text",
    }


@pytest.mark.slow
@needs_program("llama-gguf-split")
def test_a_folder_and_a_list_of_all_shards_name_each_model_once(tmp_path, converted):
    subprocess.run(["llama-gguf-split", "--split-max-tensors", "12", converted("q4_0"), tmp_path / "split"], check=True)
    shutil.copy(converted("q4_0"), tmp_path / "whole.gguf")
    for named in ([tmp_path], sorted(tmp_path.iterdir())):
        split, whole = rows_of(*named, source=converted())
        assert (split["name"], whole["name"], split["kl"]) == ("split-00001-of-00002.gguf", "whole.gguf", whole["kl"])


def test_bad_input_is_refused_with_its_cause(tmp_path, checkpoint, converted, berts):
    (short := tmp_path / "short.txt").write_text("The tide.\n")
    api.convert(write_checkpoint(tmp_path / "larger", vocab_size=352), larger := tmp_path / "larger.gguf")
    for file, options, message in (
        (converted(), {"text": short}, "too few for 1 chunk of 64 tokens"),
        (converted(), {"context": 65}, "more than the model's own of 64"),
        (checkpoint, {}, "is a checkpoint"),
        (larger, {}, "is another model than"),
        (berts / "cased.gguf", {}, "does not predict tokens"),
    ):
        with pytest.raises(api.LogitproofError, match=message):
            api.quality(file, source=checkpoint, **options)


@pytest.mark.slow
def test_any_family_has_the_figures_of_a_native_one(checkpoint, converted, request):
    file, keys = converted("q4_0"), ("kl", "kl_max", "same_top", "perplexity")

    def figures():
        rows = (rows_of(file, source=checkpoint, context=32, weights_only=each)[0] for each in (False, True))
        return [row[key] for row in rows for key in keys]

    native = figures()
    request.getfixturevalue("no_native_family")
    assert figures() == pytest.approx(native, 1e-3)
