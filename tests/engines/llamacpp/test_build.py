"""Against a second build of llama.cpp: the one whose llama-server is on the PATH."""

import json
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from logitproof import api
from logitproof.engines.llamacpp.build import find_build
from logitproof.errors import InputError
from tests.tiny import LOGITPROOF, places

WRONG_SOFTMAX = """
#include <dlfcn.h>
#include "ggml.h"
ggml_tensor *ggml_soft_max_ext(ggml_context *context, ggml_tensor *x, ggml_tensor *mask, float scale, float bias) {
    auto real = (decltype(&ggml_soft_max_ext))dlsym(RTLD_NEXT, "ggml_soft_max_ext");
    return real(context, x, mask, scale * 1.01f, bias);
}
"""
# This takes the first rows in place of the outputs' rows, which is right whenever all tokens are outputs.
WRONG_ROWS = """
#include <dlfcn.h>
#include "ggml.h"
ggml_tensor *ggml_get_rows(ggml_context *context, ggml_tensor *x, ggml_tensor *rows) {
    auto real = (decltype(&ggml_get_rows))dlsym(RTLD_NEXT, "ggml_get_rows");
    if (x->op != GGML_OP_MUL_MAT) return real(context, x, rows);
    return ggml_view_2d(context, x, x->ne[0], rows->ne[0], x->nb[1], 0);
}
"""


@pytest.fixture(scope="module")
def installed():
    if not (server := shutil.which("llama-server")):
        pytest.skip("llama-server is not on the PATH")
    return Path(server).resolve().parents[1]


def linked_copy(installed, folder):
    (folder / "lib").mkdir(parents=True)
    (folder / "include").symlink_to(installed / "include")
    for path in (installed / "lib").iterdir():
        (folder / "lib" / path.name).symlink_to(path)
    return folder


def override_operator(build, source):
    """Puts a library with this source before the real ggml, by way of a linker script."""
    (build / "lib" / "libggml.so").unlink()
    (build / "lib" / "libggml.so").write_text("INPUT(-lggml-wrong libggml.so.0)")
    (build / "wrong.cpp").write_text(source)
    options = ["-shared", "-fPIC", f"-I{build / 'include'}", "-o", build / "lib" / "libggml-wrong.so"]
    subprocess.run(["c++", build / "wrong.cpp", *options], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("type_name", ["f32", "q4_0"])
def test_another_build_passes_step_by_step(installed, converted, ids_file, type_name):
    result = api.verify(converted(type_name), engine=installed / "bin", prompts=ids_file)
    pinned = api.verify(converted(type_name), prompts=ids_file)
    assert (result.verdict, result.metrics["engine.steps"]) == ("pass", pinned.metrics["engine.steps"])
    assert "The build runs on" in str(result.summary)


@pytest.mark.slow
def test_a_wrong_operator_is_blamed_at_its_step_and_never_replayed_as_a_pass(tmp_path, installed, converted, ids_file):
    linked_copy(installed, tmp_path)
    command = ["verify", converted(), "--engine", tmp_path, "--prompts", ids_file, "--json"]
    assert [
        json.loads(subprocess.run([LOGITPROOF, *command], capture_output=True).stdout)["replayed"] for _ in range(2)
    ] == [False, True]

    override_operator(tmp_path, WRONG_SOFTMAX)
    found = json.loads(subprocess.run([LOGITPROOF, *command], capture_output=True).stdout)["findings"]
    assert [(each["blame"], each["cause"], each["tap"]) for each in found] == [
        ("engine", "attention_scale", "blk.0.scores")
    ]


@pytest.mark.slow
def test_a_build_that_keeps_the_wrong_rows_for_few_outputs_is_blamed(tmp_path, installed, converted, ids_file):
    override_operator(linked_copy(installed, tmp_path), WRONG_ROWS)
    result = api.verify(converted(), engine=tmp_path, prompts=ids_file)
    assert (result.verdict, places(result)) == ("fail", [("engine", "unknown", "blk.1.resid_mid")])
    assert "only a few tokens" in result.findings[0].detail


@pytest.mark.slow
def test_a_build_that_is_too_old_for_a_file_is_blamed_itself(tmp_path, installed, family_checkpoint, ids_file):
    build = linked_copy(installed, tmp_path / "old")
    # With this name spoiled, the build is one from before the architecture was added.
    library = (installed / "lib" / "libllama.so").read_bytes()
    assert b"\0qwen3moe\0" in library
    for path in list((build / "lib").glob("libllama.so*")):
        path.unlink()
        path.write_bytes(library.replace(b"\0qwen3moe\0", b"\0________\0"))
    api.convert(family_checkpoint("qwen3_moe"), file := tmp_path / "m.gguf")
    result = api.verify(file, engine=build, prompts=ids_file)
    assert (result.verdict, places(result)) == ("fail", [("engine", "metadata", None)])
    assert "unknown model architecture: 'qwen3moe'" in result.findings[0].detail


def touched(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def test_a_build_is_found_from_its_checkout_its_folder_and_its_programs(tmp_path):
    touched(tmp_path, "include/llama.h", "ggml/include/ggml.h", "build/bin/libllama.so", "build/bin/libggml.so.0")
    (build,) = {find_build(tmp_path / each) for each in (".", "build", "build/bin")}
    assert [each.name for each in build.libraries] == ["libggml.so.0", "libllama.so"]
    touched(tmp_path, "build-cuda/src/libllama.a", "build-cuda/ggml/src/libggml.a")
    assert [each.name for each in find_build(tmp_path / "build-cuda").libraries] == ["libllama.a", "libggml.a"]
    with pytest.raises(InputError, match="give one of build, build-cuda"):
        find_build(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["notes.txt"], "holds no libllama"),
        (["libllama.so"], "lacks include/llama.h"),
        (["libllama.so", "include/llama.h", "include/ggml.h"], "does not compile"),
    ],
)
def test_a_folder_that_is_no_build_is_refused(tmp_path, converted, names, message):
    with pytest.raises(InputError, match=message):
        api.verify(converted(), engine=touched(tmp_path / "a" / "b", *names))


@pytest.mark.parametrize(
    ("system", "name"), [("MACOS", "lib/lib{}.0.dylib"), ("MACOS", "lib/lib{}.a"), ("WINDOWS", "bin/Release/{}.dll")]
)
def test_another_systems_build_is_found_and_linked_without_gnus_options(tmp_path, monkeypatch, system, name):
    libraries = [tmp_path / name.format(each) for each in ("ggml", "ggml-base", "llama")]
    for path in (*libraries, tmp_path / "include" / "llama.h", tmp_path / "include" / "ggml.h"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    monkeypatch.setattr(psutil, system, True)
    build = find_build(tmp_path)
    assert set(build.libraries) == set(libraries)
    assert not [word for word in build._linking() if word.startswith("-Wl,--") or word in ("-ldl", "-fopenmp")]
    assert ("Metal" in build._linking()) == name.endswith(".a")
