import os
import shutil
from unittest.mock import Mock

import pytest

from logitproof import api
from logitproof.errors import InputError
from logitproof.verify.file import forward
from logitproof.verify.file.tokenizer import comparison
from tests.stand_in_hub import files_in, serving
from tests.tiny import rewrite_gguf, split_gguf, write_checkpoint


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "release").mkdir()
    return path


def verdicts(result):
    return {each["name"]: each["verdict"] for each in result.as_dict()["files"]}


def counted(monkeypatch, module, name):
    calls, real = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or real(*arguments))
    return calls


def test_a_fault_of_all_files_is_shown_once(folder, checkpoint, converted, ids_file):
    for name in ("f32", "q8_0"):
        rewrite_gguf(converted(name), folder / f"{name}.gguf", {"llama.rope.freq_base": 100.0})
    result = api.verify(folder, source=checkpoint, engine="none", prompts=ids_file)
    assert [(each.cause, each.detail[:16]) for each in result.findings] == [("rope_base", "In all 2 models:")]
    assert [len(each["findings"]) for each in result.as_dict()["files"]] == [1, 1]


@pytest.mark.slow
def test_each_file_gets_what_it_would_alone_though_the_source_runs_less(
    folder, checkpoint, converted, ids_file, monkeypatch
):
    monkeypatch.setattr("logitproof.graph.weights.KEPT_BYTES", 2**12)
    changes = {
        "a": ("q8_0", {}, {}),
        "b": ("q4_0", {}, {}),
        "c": ("q8_0", {"tokenizer.ggml.eos_token_id": 5}, {}),
        "d": ("q8_0", {}, {"blk.1.ffn_up.weight": lambda each: 2 * each}),
        "e": ("f32", {}, {"blk.1.attn_v.weight": lambda each: 2 * each}),
        "f": ("q8_0", {"llama.rope.freq_base": 100.0}, {}),
        "g": ("q8_0", {"llama.rope.freq_base": 200.0}, {}),
    }
    for name, (kind, keys, tensors) in changes.items():
        rewrite_gguf(converted(kind), folder / f"{name}.gguf", keys, tensors)
    options = {"source": checkpoint, "engine": "none", "prompts": ids_file}
    alone = [api.verify(folder / f"{name}.gguf", **options).as_dict() for name in changes]
    passes, tokenizers = counted(monkeypatch, forward, "pausing_pass"), counted(monkeypatch, comparison, "_compare")
    together = api.verify(folder, **options).as_dict()["files"]
    for key in ("verdict", "findings", "warnings", "metrics"):
        assert [each[key] for each in together] == [each[key] for each in alone]
    # The source runs for the first file, and for the one that has no rounding to set it apart in its first block.
    assert sum(reference.model.path == checkpoint for reference, *_ in passes) == 2
    assert len(tokenizers) == 4


@pytest.mark.slow
def test_a_file_that_first_differs_late_is_compared_at_every_tap(folder, converted, ids_file, monkeypatch):
    monkeypatch.setattr("logitproof.graph.weights.KEPT_BYTES", 2**12)
    shutil.copy(source := converted("q8_0"), folder / "a.gguf")
    rewrite_gguf(source, folder / "b.gguf", tensors={"blk.1.attn_v.weight": lambda each: 2 * each})
    options = {"source": source, "engine": "none", "prompts": ids_file}
    alone = api.verify(folder / "b.gguf", **options).as_dict()["findings"]
    assert api.verify(folder, **options).as_dict()["files"][1]["findings"] == alone
    assert (alone[0]["tap"], alone[0]["position"]) == ("blk.1.v", 0)


def test_a_file_that_cannot_be_judged_keeps_the_release_from_passing(folder, tmp_path, converted, ids_file):
    shutil.copy(converted(), source := folder / "source.gguf")
    shutil.copy(converted("q8_0"), folder / "q8_0.gguf")
    api.convert(write_checkpoint(tmp_path / "other", num_hidden_layers=1), folder / "other.gguf")
    result = api.verify(folder, source=source, engine="none", prompts=ids_file, allow="inconclusive")
    assert verdicts(result) == {"other.gguf": "inconclusive", "q8_0.gguf": "pass", "source.gguf": None}
    assert (result.verdict, result.exit_code) == ("inconclusive", 3)
    assert "source.gguf is another model than other.gguf" in result.as_dict()["inconclusive_because"]


@pytest.mark.parametrize("lost", ["00001", "00002"])
def test_a_lost_shard_fails(folder, converted, lost):
    split_gguf(converted(), folder / "m.gguf")
    (folder / f"m-{lost}-of-00002.gguf").unlink()
    assert api.verify(folder).verdict == "fail"


def test_a_checkpoint_stays_one_model_and_side_files_are_no_release(folder, tmp_path, checkpoint, converted, ids_file):
    shutil.copy(converted(), shutil.copytree(checkpoint, tmp_path / "both") / "m.gguf")
    assert "files" not in api.verify(tmp_path / "both", engine="torch", prompts=ids_file).as_dict()
    rewrite_gguf(converted(), folder / "mmproj.gguf", {"general.architecture": "clip"})
    with pytest.raises(InputError, match=r"no model to check, only mmproj\.gguf \(projector\)"):
        api.verify(folder)


@pytest.mark.slow
@pytest.mark.parametrize("ranges", [True, False])
def test_a_repository_is_a_release_unless_it_has_one_model(folder, tmp_path, checkpoint, converted, ids_file, ranges):
    shutil.copy(converted(), folder / "m F32.gguf")
    rewrite_gguf(converted(), folder / "mmproj.gguf", {"general.architecture": "clip"})
    one = files_in(folder)
    (folder / "Q8_0").mkdir()
    split_gguf(converted("q8_0"), folder / "Q8_0" / "m.gguf")
    shutil.copy(converted("q4_0"), folder / "m-imatrix-Q4_0.gguf")
    options = {"source": checkpoint, "engine": "none", "prompts": ids_file}
    with serving({"owner/all": files_in(folder), "owner/one": one}, tmp_path / "cache", ranges=ranges):
        result = api.verify("owner/all", **options)
        assert "files" not in api.verify("owner/one", **options).as_dict()
    models = dict.fromkeys(("Q8_0/m-00001-of-00002.gguf", "m F32.gguf", "m-imatrix-Q4_0.gguf"), "pass")
    assert verdicts(result) == models | {"mmproj.gguf": None}
    assert any((tmp_path / "cache").rglob("mmproj.gguf")) != ranges


def test_with_a_source_the_files_beside_a_checkpoint_are_meant(tmp_path, checkpoint, converted, ids_file):
    both = shutil.copytree(checkpoint, tmp_path / "both")
    rewrite_gguf(converted(), both / "m.gguf", {"llama.rope.freq_base": 100.0})
    result = api.verify(both, source=both, engine="none", prompts=ids_file)
    assert verdicts(result) == {"m.gguf": "fail", "model.safetensors": None}
    assert result.table[-1][-1] == "not checked: checkpoint"


def test_the_card_claims_the_engine_only_where_it_was_judged(folder, checkpoint, converted, ids_file):
    shutil.copy(converted(), folder / "a.gguf")
    (folder / "b.gguf").write_bytes(converted().read_bytes()[:999])
    (line,) = api.verify(folder, source=checkpoint, engine="torch", prompts=ids_file).summary
    assert "the engine's steps on 1 of them." in line


def test_an_unreadable_folder_is_named_without_its_path(folder, converted, ids_file, monkeypatch):
    shutil.copy(converted(), folder / "m.gguf")
    (folder / "locked").mkdir()

    def scandir(path, real=os.scandir):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    result = api.verify(folder, engine="torch", prompts=ids_file)
    assert verdicts(result) == {"locked": "inconclusive", "m.gguf": "pass"}
    assert "Permission denied" in result.inconclusive_because


@pytest.mark.slow
def test_no_model_of_a_repository_is_passed_over(tmp_path, checkpoint, converted, ids_file, monkeypatch):
    wrong = rewrite_gguf(converted(), tmp_path / "wrong.gguf", {"llama.rope.freq_base": 100.0})
    matrix = rewrite_gguf(
        converted(), tmp_path / "matrix.gguf", {"general.type": "imatrix", "general.architecture": None}
    )
    repositories = {
        "owner/two": {"m-F32.gguf": converted(), "m-F32-imatrix.gguf": wrong},
        "owner/one": {"m-F32.gguf": converted(), "imatrix.gguf": matrix},
        "owner/both": files_in(checkpoint) | {"m.gguf": wrong},
    }
    options = {"source": checkpoint, "engine": "none", "prompts": ids_file}
    with serving(repositories, tmp_path / "cache"):
        assert verdicts(api.verify("owner/two", **options)) == {"m-F32-imatrix.gguf": "fail", "m-F32.gguf": "pass"}
        assert "files" not in api.verify("owner/one", **options).as_dict()
        assert verdicts(api.verify("owner/both", **options)) == {"m.gguf": "fail", "model.safetensors": None}
        monkeypatch.setattr("huggingface_hub.list_repo_files", Mock(side_effect=OSError("no route")))
        with pytest.raises(InputError, match="a release cannot be checked whole"):
            api.verify("owner/two", **options)
