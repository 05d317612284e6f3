import shutil

import pytest

from logitproof.cli.overrides import with_quoted_path
from logitproof.formats.files import sha256_file


@pytest.mark.slow
@pytest.mark.parametrize("grid", [[], ["-m"]])
def test_odd_paths_work_in_overrides_and_profiles(cli, fresh, monkeypatch, checkpoint, converted, grid):
    odd = shutil.copytree(checkpoint, fresh / "a b,c=${d} [é] 'f' \\${g")
    (fresh / "conf" / "model").mkdir(parents=True)
    (fresh / "conf" / "model" / "mine.yml").write_text(f"path: {odd.name}\r\n", encoding="utf-16")
    (fresh / "conf" / "model" / "broken.yaml").write_text("pth: x")
    monkeypatch.chdir(odd)
    for number, model in enumerate((["model=mine"], ["model=local", f"model.path={odd}"])):
        done = cli("run", *grid, *model, "check=convert", f"check.out={odd}/é {number} ${{model.type}}.gguf")
        assert done.exit_code == 0, done.stderr
        assert sha256_file(odd / f"é {number} f32.gguf") == sha256_file(converted())
        assert "broken.yaml: unknown key 'pth'" in done.stderr
    assert cli("run", "model=broken").exit_code == 2


def test_a_list_of_paths_stays_a_sweep(tmp_path):
    word = f"model.path={tmp_path}/a.gguf,{tmp_path}/b.gguf"
    assert with_quoted_path(word, is_grid=True) == word


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        (["check.promts=p.txt"], "check.prompts"),
        (["check=ablate", "check.memroy=2G"], "check.memory"),
        (["backend.cachetype=f16"], "backend.cache_type"),
        (["modle=synthetic"], "model"),
        (["-m", "check=verify,ablat"], "ablate"),
        (["model=synthetic", "+model.sorce=x"], "source"),
    ],
)
def test_a_slip_gets_one_line_with_the_right_name(cli, arguments, meant):
    done = cli("run", *arguments)
    (line,) = done.stderr.splitlines()
    assert (done.exit_code, line.endswith(f"did you mean {meant!r}?")) == (2, True)
