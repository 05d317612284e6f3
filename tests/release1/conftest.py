import pytest

from tests.release1.surface import unpack


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A fresh copy of release 1's workspace, which is also the current folder."""
    unpack(folder := tmp_path / "workspace")
    monkeypatch.setenv("LOGITPROOF_HOME", str(folder))
    monkeypatch.chdir(folder)
    return folder
