import json
import shutil

import pytest
from typer.testing import CliRunner

from logitproof.cli.commands import app
from logitproof.evidence import identity
from logitproof.evidence.database import open_store
from logitproof.formats.files import sha256_file


@pytest.fixture
def cli(monkeypatch):
    # `run` hands its arguments to Hydra through sys.argv.
    monkeypatch.setattr("sys.argv", ["pytest"])
    return lambda *arguments: CliRunner().invoke(app, [str(argument) for argument in arguments])


@pytest.fixture
def report(cli):
    """Runs a command that must end well, and returns its JSON."""

    def run(*arguments, code=0):
        done = cli(*arguments, "--json")
        assert done.exit_code == code, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """A workspace without runs, which is also the current folder."""
    open_store(folder := tmp_path / "work space")
    monkeypatch.setenv("LOGITPROOF_HOME", str(folder))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def edit_code(tmp_path, monkeypatch):
    """Adds a comment to a file in a copy of the source, which the code hashes then read."""
    copy = shutil.copytree(identity.PACKAGE, tmp_path / "src" / "logitproof", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(identity, "PACKAGE", copy)
    return lambda name: (copy / name).write_text((copy / name).read_text() + "# A comment.\n")


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    """Adds a model to an Ollama store, in a home folder that has no other store."""
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("OLLAMA_MODELS", "HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "LLAMA_CACHE"):
        monkeypatch.delenv(name, raising=False)
    store = tmp_path / "home" / ".ollama" / "models"

    def add(name, **files):
        manifest = store / "manifests" / "registry.ollama.ai" / name
        for folder in (manifest.parent, store / "blobs"):
            folder.mkdir(parents=True, exist_ok=True)
        layers = []
        for kind, path in files.items():
            shutil.copy(path, store / "blobs" / f"sha256-{sha256_file(path)}")
            layers.append(
                {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{sha256_file(path)}"}
            )
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        return manifest

    return add
