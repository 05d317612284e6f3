import pytest

from logitproof.errors import InputError
from logitproof.formats.files import sha256_file
from logitproof.locations import read_conf
from logitproof.model.hub import Pin, fetch_pinned

PIN = read_conf("model", "smollm2-135m")["hub"]


def test_a_changed_file_is_fetched_again(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    expected = PIN["files"]["config.json"]
    fetch_pinned(Pin(**PIN | {"files": {"config.json": expected}}), tmp_path)
    assert sha256_file(tmp_path / "config.json") == expected


def test_a_file_with_another_hash_is_not_kept(tmp_path):
    with pytest.raises(InputError, match="is pinned"):
        fetch_pinned(Pin(**PIN | {"files": {"config.json": PIN["files"]["README.md"]}}), tmp_path)
    assert list(tmp_path.iterdir()) == []
