import pytest
from typer.testing import CliRunner

from logitproof.cli.commands import app


@pytest.fixture
def cli(monkeypatch):
    # `run` hands its arguments to Hydra through sys.argv.
    monkeypatch.setattr("sys.argv", ["pytest"])
    return lambda *arguments: CliRunner().invoke(app, [str(argument) for argument in arguments])
