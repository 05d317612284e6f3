import tomllib

import pytest

from logitproof.contract.pairs.converter import VERSION, convert_all, source_package
from logitproof.errors import LogitproofError
from logitproof.locations import CHECKOUT


def test_the_converter_is_that_of_the_pinned_engine():
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras["llamacpp"] == [f"llama-cpp-python=={VERSION}"]


def test_an_archive_with_another_hash_is_taken_from_neither_the_cache_nor_the_index(tmp_path, monkeypatch):
    for folder in (tmp_path / "logitproof", tmp_path / "index"):
        folder.mkdir()
        (folder / f"llama_cpp_python-{VERSION}.tar.gz").write_bytes(b"something else")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    with pytest.raises(LogitproofError, match=r"(?s)pip could not fetch.*DO NOT MATCH THE HASHES"):
        source_package()


@pytest.mark.slow
def test_a_failed_conversion_says_why(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["NoSuchModel"]}')
    with pytest.raises(LogitproofError, match=r"(?s)converter failed.*NoSuchModel"):
        convert_all(source_package(), [tmp_path])
