import shlex
import shutil

import pytest
from typer.testing import CliRunner

from logitproof import api
from logitproof.cli.commands import app
from logitproof.evidence.manifest import read_manifest


@pytest.mark.slow
def test_a_manifests_command_repeats_its_run(tmp_path, monkeypatch, checkpoint):
    source = shutil.copytree(checkpoint, tmp_path / "a b,c=${d}")
    out = tmp_path / "it's é.npz"
    api.trace(source, out, taps=["blk.1.*", "logits"], index=1, folder=tmp_path / "run")
    first = out.read_bytes()
    out.unlink()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["pytest"])
    done = CliRunner().invoke(app, shlex.split(read_manifest(tmp_path / "run").command)[1:])
    assert done.exit_code == 0, done.stderr
    assert out.read_bytes() == first
