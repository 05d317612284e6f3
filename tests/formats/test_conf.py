import pytest

from logitproof.errors import InputError
from logitproof.evidence.resolve import read_profile
from logitproof.formats.conf import MAX_CONF_BYTES, read_conf


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOGITPROOF_HOME", str(tmp_path))
    (tmp_path / "conf" / "model").mkdir(parents=True)
    return tmp_path / "conf" / "model"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["mine.yaml", "mine.YML"])
def test_a_profile_is_the_same_however_it_was_saved(folder, name, encoding):
    (folder / name).write_bytes("\r\npath: é, ${x}.gguf  \r\n\r\ntype: q8_0".encode(encoding))
    assert read_conf("model", "mine") == {"path": "é, ${x}.gguf", "type": "q8_0"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path: a\nsorce: b", "mine.yaml: unknown key 'sorce'; did you mean 'source'"),
        (b"hub:\n  license: MIT", "hub: unknown key 'license'; did you mean 'licence'"),
        (b"path: a\npath: b", "line 2: not valid YAML: the key 'path' is given twice"),
        (b"path: a\n\ttype: f16", "line 2: not valid YAML"),
        (b"type: f16\npath: caf\xe9\n", "line 2: not valid UTF-8"),
        (b"path:a", "a space after each colon"),
        (b"", "expected lines"),
        (b"[" * 5000, "not valid YAML"),
        (b"#" * (MAX_CONF_BYTES + 1), "over the limit of 256 KiB"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_profile_names_the_cause(folder, content, message):
    (folder / "mine.yaml").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_profile("mine")
