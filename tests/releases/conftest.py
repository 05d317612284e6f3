import pytest

from tests.releases.questions import RELEASES, Release
from tests.releases.surface import unpack


def pytest_make_parametrize_id(val):
    return f"release {val.number}" if isinstance(val, Release) else None


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def workspace(release, tmp_path, monkeypatch):
    """A fresh copy of the release's workspace, which is also the current folder."""
    unpack(release, folder := tmp_path / "workspace")
    monkeypatch.setenv("LOGITPROOF_HOME", str(folder))
    monkeypatch.chdir(folder)
    return folder
