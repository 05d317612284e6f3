import json

import pytest

from logitproof.errors import InputError
from logitproof.formats.prompts import MAX_CHARACTERS, MAX_FILE_BYTES, MAX_PROMPTS, read_prompts


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize(
    "content", ["  a\u2028b \nné\n", "\ufeff  a\u2028b \r\nné\r\n", "\n  a\u2028b \n\n \nné", "  a\u2028b \rné\r"]
)
def test_text_is_the_same_however_it_was_saved_and_keeps_its_white_space(tmp_path, content):
    assert [prompt.text for prompt in read(tmp_path, "p.TXT", content.encode())] == ["  a\u2028b ", "né"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", " a\t\r\n\ufeffné 水"),
        ("p.JSONL", '{"text": " a\\t"}\r\n\r\n{"text": "né 水"}'),
        ("p.json", '{"text": " a\\t"}\n"né 水"\n'),
        ("p.jsonl", '[{"text": " a\\t"}, {"text": "né 水"}]'),
        ("p.json", json.dumps([" a\t", {"text": "né 水"}], indent=2)),
    ],
)
def test_every_encoding_and_layout_gives_the_same_prompts(tmp_path, name, content, encoding):
    assert [prompt.text for prompt in read(tmp_path, name, content.encode(encoding))] == [" a\t", "né 水"]


def test_text_that_only_looks_like_json_is_text(tmp_path):
    lines = ["[1] Smith, 2020", '{"a": 1}', "42"]
    assert [prompt.text for prompt in read(tmp_path, "p.txt", "\n".join(lines).encode())] == lines


def test_each_kind_of_line(tmp_path):
    content = b'{"text": "a", "name": "x"}\n\n{"token_ids": [0, 5]}\n{"messages": [{"role": "user", "content": "b"}]}'
    text, ids, chat = read(tmp_path, "p.jsonl", content)
    assert (text.text, ids.token_ids, ids.name, chat.messages[0].content) == ("a", [0, 5], "line 3", "b")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"\n \n", "is empty"),
        ("p.csv", b"a", "ends in .txt, .jsonl or .json"),
        ("p.json", b"[]", "is empty"),
        ("p.txt", "a\nné\n".encode("cp1252"), "line 2: not valid UTF-8"),
        ("p.txt", "水 a".encode("utf-16-le"), "line 1: holds a NUL"),
        ("p.txt", b'\n{"id": 1, "text": "a"}', "line 2: this is JSON"),
        ("p.txt", json.dumps([{"text": "a"}], indent=2).encode(), "this is JSON.* use .jsonl or .json"),
        ("p.txt", json.dumps(["a", "b"], indent=2).encode(), "this is JSON"),
        ("p.txt", b'{"prompt": "a"}\n{"prompt": "b"}', "this is JSON"),
        ("p.txt", b'[\n {\n  "text": "cut sho', "this is JSON"),
        ("p.txt", b"a" * (MAX_FILE_BYTES + 1), "over the limit of 16 MiB"),
        ("p.txt", b"a" * (MAX_CHARACTERS + 1), "line 1: 1,048,577 characters is over the limit.*; split it"),
        ("p.json", json.dumps(["a"] * (MAX_PROMPTS + 5)).encode(), "10,005 prompts is over the limit"),
        ("p.txt", b"a\n" * (MAX_PROMPTS + 1), "over the limit"),
        ("p.jsonl", b'{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ("p.json", b'[\n"a",\n]', "trailing comma at line 3"),
        ("p.json", b'["a", 5]', "item 2: expected keys"),
        ("p.jsonl", b'{"prompt": "a"}', "unknown key 'prompt'"),
        ("p.jsonl", b'{"text": "a", "label": 1}', "unknown key 'label'"),
        ("p.jsonl", b'{"messages": [{"role": "user", "content": "a"}], "tool": []}', "did you mean 'tools'"),
        ("p.jsonl", b'{"text": "a", "tools": [{}]}', "needs messages"),
        ("p.jsonl", b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "only text can be run"),
        ("p.jsonl", b'{"text": "a", "token_ids": [1]}', "exactly one of"),
        ("p.jsonl", b'{"token_ids": [1, true]}', "token_ids.1"),
        ("p.jsonl", b'{"token_ids": [-1]}', "token_ids.0"),
        ("p.jsonl", b'{"text": "\\ud800"}', "line 1"),
        ("p.jsonl", b'{"messages": [{"role": "user"}]}', "needs content or tool_calls"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)
