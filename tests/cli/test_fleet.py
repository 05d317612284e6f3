import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from logitproof.evidence.store import Store
from tests.tiny import assigned, rewrite_gguf


@pytest.mark.slow
def test_every_store_is_searched_twins_are_merged_and_each_skip_has_its_reason(
    report, fresh, tmp_path, ollama, converted, ids_file
):
    folder, home = tmp_path / "my models", Path.home()
    hub = home / ".cache/huggingface/hub/models--me--tiny-1.5"
    studio = home / ".lmstudio/models/me/tiny"
    for each in (folder, hub / "blobs", hub / "snapshots" / "abc", studio):
        each.mkdir(parents=True)

    def changed(name, keys=None, tensors=None):
        return rewrite_gguf(converted(), folder / name, keys, tensors)

    shutil.copy(converted(), folder / "v1.5-base.gguf")
    changed("$tuned$ <b>", tensors={"output.weight": assigned((-1, -1), 2)})
    changed("nan.gguf", tensors={"blk.0.attn_q.weight": assigned((0, 0), np.nan)})
    changed("mamba.gguf", {"general.architecture": "mamba"})
    adapter, projector = (
        changed("lora.gguf", {"general.type": "adapter"}),
        changed("p.gguf", {"general.architecture": "clip"}),
    )
    (folder / "cut.gguf").write_bytes(converted().read_bytes()[:5000])
    (folder / "gone.gguf").symlink_to("nowhere")
    (folder / "notes.txt").write_text("no model")
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe")
    ollama("library/tiny3.1/8b-q4.0", model=converted(), projector=projector)
    ollama("me/tuned/latest", model=converted(), adapter=adapter)
    ollama("library/broken/latest").write_text("{")
    shutil.copy(converted("q8_0"), hub / "blobs" / "f00d")
    (hub / "snapshots" / "abc" / "q8.gguf").symlink_to(hub / "blobs" / "f00d")
    shutil.copy(converted("q4_0"), studio / "q4.gguf")

    fleet = report("fleet", folder, "--prompts", ids_file)
    models = {each["name"]: each for each in fleet["models"]}
    assert {name: (each["reason"] or each["status"]).partition(":")[0] for name, each in models.items()} == {
        **dict.fromkeys(["v1.5-base.gguf", "$tuned$ <b>", "me/tiny-1.5/q8.gguf", "me/tiny/q4.gguf"], "swept"),
        **dict.fromkeys(["cut.gguf", "gone.gguf", "broken:latest"], "unreadable"),
        **dict.fromkeys(["lora.gguf", "me/tuned:latest"], "adapter"),
        **dict.fromkeys(["p.gguf", "tiny3.1:8b-q4.0 (projector)"], "projector"),
        "mamba.gguf": "unsupported",
        "nan.gguf": "failed",
    }
    base = models["v1.5-base.gguf"]
    assert base["aliases"] == ["tiny3.1:8b-q4.0"]
    alone = report("ablate", "tiny3.1:8b-q4.0", "--components", "layer", "--prompts", ids_file)
    assert (alone["run_id"], [row["kl"] for row in alone["components"]]) == (base["run_id"], base["by_layer"])
    assert "fleet.png" in [each.path for each in Store(fresh).client.list_artifacts(fleet["run_id"])]
    assert report("fleet", folder, "--prompts", ids_file)["replayed"]
    assert len(report("fleet", folder, "--no-stores", "--prompts", ids_file)["models"]) == 8


def test_what_would_fail_every_sweep_is_bad_input(cli, tmp_path, ollama, converted):
    for arguments, message in (
        ([tmp_path / "absent"], "no such file"),
        ([tmp_path], "no GGUF file was found"),
        ([converted(), "--components", "synapse"], "unknown component"),
        ([converted(), "--device", "tpu"], "unknown device"),
    ):
        done = cli("fleet", *arguments)
        assert (done.exit_code, message in done.stderr) == (2, True)


def test_llama_cpps_cache_is_searched_but_for_unfinished_downloads(report, fresh, ollama, converted, ids_file):
    (cache := Path.home() / ".cache" / "llama.cpp").mkdir(parents=True)
    shutil.copy(converted(), cache / "owner_repo_m-F32.gguf")
    (cache / "owner_repo_m-Q8_0.gguf.downloadInProgress").write_bytes(converted("q8_0").read_bytes()[:999])
    models = report("fleet", "--prompts", ids_file)["models"]
    assert [(each["name"], each["status"]) for each in models] == [("owner_repo_m-F32.gguf", "swept")]
