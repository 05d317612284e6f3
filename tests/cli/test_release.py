import shutil

import numpy as np
import pytest

from logitproof.formats.importance import SquaredInputs, write_importance
from tests.tiny import rewrite_gguf, split_gguf


@pytest.fixture
def release(fresh, converted):
    (folder := fresh / "release").mkdir()
    shutil.copy(converted(), folder / "m-F32.gguf")
    split_gguf(converted("q8_0"), folder / "m-Q8_0.gguf")
    return folder


def rows(result, *keys):
    return {each["name"]: tuple(each[key] for key in keys) for each in result["files"]}


@pytest.mark.slow
def test_a_release_gets_one_table_and_a_rerun_replays_what_is_unchanged(
    release, checkpoint, converted, ids_file, cli, report
):
    rewrite_gguf(converted(), release / "a|<b>.gguf", {"llama.rope.freq_base": 100.0})
    (release / "cut.gguf").write_bytes(converted().read_bytes()[:-9])
    (release / "._m-F32.gguf").write_bytes(b"\0\5\x16\7" + bytes(60))
    (release / "imatrix.dat").touch()
    write_importance(release / "i.gguf", {"a": SquaredInputs(np.ones((1, 4)), np.ones(1))}, "text", (1, 1))
    rewrite_gguf(converted(), release / "mmproj.gguf", {"general.architecture": "clip"})
    rewrite_gguf(converted(), release / "lora.gguf", {"general.type": "adapter"})
    command = "verify", release, "--source", checkpoint, "--prompts", ids_file

    first = report(*command, "--markdown", "card.md", "--html", "page.html", code=1)
    assert first["headline"] == "fail; of 4 models, 2 pass, 2 fail"
    assert rows(first, "kind", "verdict") == {
        "._m-F32.gguf": ("macOS metadata", None),
        "a|<b>.gguf": ("model", "fail"),
        "cut.gguf": ("model", "fail"),
        "i.gguf": ("importance matrix", None),
        "imatrix.dat": ("importance matrix", None),
        "lora.gguf": ("adapter", None),
        "m-F32.gguf": ("model", "pass"),
        "m-Q8_0-00001-of-00002.gguf": ("model", "pass"),
        "mmproj.gguf": ("projector", None),
    }
    card, page = ((release.parent / name).read_text(encoding="utf-8") for name in ("card.md", "page.html"))
    assert r"| a\|\<b\>.gguf | F32 | 0.4 MB | fail |" in card
    assert "a|&lt;b&gt;.gguf" in page
    assert str(release) not in card + page

    again = cli(*command)
    assert (again.exit_code, again.stdout.count("Verdict")) == (1, 1)
    assert f"run {first['run_id']} (replayed" in again.stdout

    shutil.copy(converted("f16"), release / "a|<b>.gguf")
    (release / "cut.gguf").unlink()
    mended = rows(report(*command), "replayed")
    assert [mended[name] for name in ("a|<b>.gguf", "m-F32.gguf")] == [(False,), (True,)]


@pytest.mark.slow
def test_a_run_on_headers_and_a_whole_one_never_stand_for_each_other(fresh, checkpoint, converted, ids_file, report):
    command = "verify", converted(), "--source", checkpoint, "--prompts", ids_file, "--engine", "none"
    runs = [report(*command, "--headers-only", code=3), report(*command), report(*command, "--headers-only", code=3)]
    assert not any(each["replayed"] for each in runs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--source", "absent"], "no such file"),
        (["--engine", "none"], "nothing to verify"),
        (["--prompts", "p.txt", "--markdown", "p.txt"], "is an input"),
        (["--engine", "trace.npz"], "shows one model"),
        (["--markdown", "release/m-Q8_0-00002-of-00002.gguf"], "a model's name"),
    ],
)
def test_what_would_stop_every_file_is_bad_input(release, report, options, message):
    (release.parent / "p.txt").write_text("the tide", encoding="utf-8")
    assert message in report("verify", release, *options, code=2)["error"]
