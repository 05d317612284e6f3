import pytest

from logitproof.engines.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.formats.gguf_reader import read_gguf
from logitproof.publish.chunks import read_long_text, tokenize
from logitproof.publish.settings import QUALITY_TEXT
from tests.tiny import rewrite_gguf


@pytest.mark.parametrize("adds_eos", [False, True])
def test_the_first_tokens_are_those_of_the_whole_text(tmp_path, converted, adds_eos):
    file = read_gguf(rewrite_gguf(converted(), tmp_path / "m.gguf", {"tokenizer.ggml.add_eos_token": adds_eos}))
    for text in (read_long_text(QUALITY_TEXT)[:2000], "a" + " " * 300 + "b\n\n\nc", "1234567890" * 30):
        whole, bos = tokenize(file, text)
        for most in (1, 64, len(whole), len(whole) + 1):
            assert tokenize(file, text, most) == (whole[:most], bos)


def test_a_few_tokens_take_only_the_opening_of_a_long_text(converted, monkeypatch):
    encode, lengths = LlamaCppTokenizer.encode, []

    def counting(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(LlamaCppTokenizer, "encode", counting)
    assert len(tokenize(read_gguf(converted()), read_long_text(QUALITY_TEXT) * 100, 64)[0]) == 64
    assert sum(lengths) < 2000
