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


def test_an_input_is_not_overwritten_through_a_link(tmp_path):
    (tmp_path / "in").touch()
    (tmp_path / "link").symlink_to("in")
    with pytest.raises(InputError, match="is an input"), replacing(tmp_path / "link", [tmp_path / "in"]):
        pass


def test_json_has_no_bare_nan():
    assert to_json({"a": (float("nan"), float("inf"), 1.5)}) == '{"a": [null, null, 1.5]}'
