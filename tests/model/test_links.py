import shutil

import pytest

from logitproof.errors import InputError
from logitproof.model.links import refresh_links


@pytest.fixture
def mine(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "mine")


def test_links_follow_files_that_come_and_go(mine, converted, tmp_path):
    refresh_links(folder := tmp_path / "source", [mine, converted()], "m")
    (mine / "tokenizer_config.json").rename(mine / "chat_template.jinja")
    (mine / "optimizer.pt").touch()
    (folder / "notes.txt").touch()
    refresh_links(folder, [mine, converted()], "m")
    kept = {"config.json", "model.safetensors", "tokenizer.json", "m.gguf", "notes.txt"}
    assert {path.name for path in folder.iterdir()} == {*kept, "chat_template.jinja"}
    assert (folder / "m.gguf").samefile(converted())


def test_no_file_of_the_users_is_replaced(mine, tmp_path):
    (folder := tmp_path / "source").mkdir()
    (folder / "config.json").write_text("edited")
    with pytest.raises(InputError, match="hides"):
        refresh_links(folder, [mine], "m")
    assert (folder / "config.json").read_text() == "edited"
    (tmp_path / "link").symlink_to(mine)
    with pytest.raises(InputError, match="is itself a link"):
        refresh_links(tmp_path / "link", [mine], "m")
    with pytest.raises(InputError, match=r"correct `links` in conf/model/m\.yaml"):
        refresh_links(folder, [tmp_path / "moved"], "m")


def test_the_users_own_links_stay_when_the_checkpoint_moves(mine, tmp_path):
    refresh_links(folder := tmp_path / "source", [mine], "m")
    (tmp_path / "chat_template.jinja").write_text("mended")
    (folder / "chat_template.jinja").symlink_to(tmp_path / "chat_template.jinja")
    refresh_links(folder, [copy := shutil.copytree(mine, tmp_path / "copy")], "m")
    assert (folder / "config.json").samefile(copy / "config.json")
    (copy / "chat_template.jinja").write_text("original")
    with pytest.raises(InputError, match="hides"):
        refresh_links(folder, [copy], "m")
    with pytest.raises(InputError, match="is in the folder of links"):
        refresh_links(folder, [folder], "m")
    assert (folder / "chat_template.jinja").read_text() == "mended"
    assert (folder / "config.json").samefile(copy / "config.json")
