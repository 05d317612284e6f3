import os

import pytest

from logitproof.errors import InputError
from logitproof.formats.files import replacing, to_json


def test_an_interrupted_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    target = tmp_path / "out"
    target.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(target) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), target.read_text()) == ([target], "old")


@pytest.mark.parametrize(
    "name", ["link", "hard link", "here/in", "absent/../in", "absent/../link", "a/b/../../here/in"]
)
def test_an_input_is_not_overwritten_under_another_name(tmp_path, name):
    (tmp_path / "in").touch()
    (tmp_path / "link").symlink_to("in")
    (tmp_path / "hard link").hardlink_to(tmp_path / "in")
    (tmp_path / "here").symlink_to(".")
    with pytest.raises(InputError, match="is an input"), replacing(tmp_path / name, [tmp_path / "in"]):
        pass


def test_a_folder_or_a_pipe_is_not_replaced_under_another_name(tmp_path):
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for name in ("folder", "pipe"):
        with pytest.raises(InputError, match=f"a {name}; name a file"), replacing(tmp_path / "absent" / ".." / name):
            pass


def test_json_has_no_bare_nan():
    assert to_json({"a": (float("nan"), float("inf"), 1.5)}) == '{"a": [null, null, 1.5]}'


def test_a_new_file_is_kept_if_the_old_one_is_in_use(tmp_path, monkeypatch):
    (target := tmp_path / "m.gguf").write_text("old")
    replace = os.replace

    def as_on_windows(source, destination):
        if destination == target:
            raise PermissionError(13, "Access is denied")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", as_on_windows)
    with (
        pytest.raises(OSError, match=r"in use or protected; the new file is m-\w+\.gguf"),
        replacing(target) as scratch,
    ):
        scratch.write_text("new")
    assert [path.read_text() for path in sorted(tmp_path.iterdir())] == ["new", "old"]
