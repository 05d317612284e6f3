from dataclasses import replace

import pytest

from logitproof.contract import malformed
from logitproof.contract.claims import Claims
from logitproof.contract.malformed_cases import cases, control
from logitproof.evidence.resolve import resolve_name
from logitproof.formats import gguf_reader
from logitproof.publish.inspection import inspect


@pytest.fixture
def valid():
    return control(resolve_name("synthetic").model)


def test_offsets_point_at_the_byte_that_was_changed(tmp_path, valid):
    corpus = {case.name: case.data for case in cases(valid)}
    for name, marker in (("bad-utf8-value", b"\xff"), ("bad-tensor-type", b"\xe7\3\0\0"), ("version-4", b"\4\0\0\0")):
        (tmp_path / name).write_bytes(corpus[name])
        assert corpus[name][malformed.refusal(tmp_path / name)[1].offset :].startswith(marker)


def test_legal_variations_of_the_control_open(tmp_path, valid):
    for data in (replace(valid, version=2).packed(), valid.packed() + bytes(100)):
        (tmp_path / "m").write_bytes(data)
        assert inspect(tmp_path / "m").obstacle is None


@pytest.mark.parametrize("lenient", [False, True])
def test_the_corpus_check_fails_for_a_reader_that_allows_overlap(tmp_path, monkeypatch, valid, lenient):
    monkeypatch.setattr(malformed, "cases", lambda valid: [case for case in cases(valid) if case.name == "overlap"])
    if lenient:
        monkeypatch.setattr(gguf_reader, "_placed", lambda file, **_: file)
    claims = Claims()
    malformed.malformed_corpus(claims, resolve_name("synthetic").model, tmp_path)
    result = claims.finish("corpus")
    assert result.verdict == ("fail" if lenient else "pass")
    assert result.attachments["index"][0]["gguf"] == "accepts"
