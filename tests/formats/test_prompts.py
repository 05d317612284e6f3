import pytest

from logitproof.errors import InputError
from logitproof.formats.prompts import MAX_PROMPTS, read_prompts


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    "content", ["  a\u2028b \nné\n", "\ufeff  a\u2028b \r\nné\r\n", "\n  a\u2028b \n\n \nné", "  a\u2028b \rné\r"]
)
def test_text_is_the_same_however_it_was_saved_and_keeps_its_white_space(tmp_path, content):
    assert [prompt.text for prompt in read(tmp_path, "p.TXT", content.encode())] == ["  a\u2028b ", "né"]


def test_each_kind_of_line(tmp_path):
    content = b'{"text": "a", "label": 1}\n\n{"token_ids": [0, 5]}\n{"messages": [{"role": "user", "content": "b"}]}'
    text, ids, chat = read(tmp_path, "p.jsonl", content)
    assert (text.text, ids.token_ids, ids.name, chat.messages[0].content) == ("a", [0, 5], "line 3", "b")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"\n \n", "is empty"),
        ("p.csv", b"a", "ends in .txt or .jsonl"),
        ("p.txt", "né".encode("cp1252"), "save it as UTF-8"),
        ("p.txt", "abc".encode("utf-16"), "save it as UTF-8"),
        ("p.txt", "abc".encode("utf-16-le"), "save it as UTF-8"),
        ("p.txt", b"a\n" * (MAX_PROMPTS + 1), "over the limit"),
        ("p.jsonl", b'{"text": "a"}\n{"text": ', "line 2: Invalid JSON"),
        ("p.jsonl", b'[{"text": "a"}]', "not an array"),
        ("p.jsonl", b'{"prompt": "a"}', "exactly one of"),
        ("p.jsonl", b'{"text": "a", "token_ids": [1]}', "exactly one of"),
        ("p.jsonl", b'{"token_ids": [1, true]}', "token_ids.1"),
        ("p.jsonl", b'{"token_ids": [-1]}', "token_ids.0"),
        ("p.jsonl", b'{"text": "\\ud800"}', "line 1"),
        ("p.jsonl", b'{"messages": [{"role": "user"}]}', "messages.0.content"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)
