import json
import shutil

import pytest
from gguf import TokenType

from logitproof import api
from logitproof.model.generic_family import open_generic
from logitproof.model.source_tokenizer import convertible_vocabulary
from tests.tiny import assigned, change_tokenizer, keys_of, places, rewrite_gguf, warned, write_checkpoint

BROKEN_TEMPLATE = {"tokenizer.chat_template": "{% if %}"}


def prefixed(keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.fixture
def verify_copy(tmp_path, ids_file):
    """Verifies a changed copy of a file, and leaves it where `mended` looks for it."""

    def verify(path, source, keys):
        changed = rewrite_gguf(path, tmp_path / "changed.gguf", keys)
        return api.verify(changed, source=source, engine="none", prompts=ids_file)

    return verify


@pytest.mark.parametrize("name", ["uncased", "cased"])
def test_a_correct_wordpiece_is_tokenized_and_raises_no_alarm(berts, verify_copy, name):
    result = verify_copy(berts / f"{name}.gguf", berts / name, {})
    assert (places(result), [each for each in warned(result) if each[0] == "file"]) == ([], [])
    assert any("give the same token ids" in line for line in result.summary)


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("cased", {"normalizer.lowercase": None}, "normalization"),
        ("cased", {"normalizer.strip_accents": True}, "normalization"),
        ("uncased", {"normalizer.lowercase": False}, "normalization"),
        ("uncased", {"unknown_token_id": None}, "special_token"),
        ("uncased", {"bos_token_id": None}, "bos"),
        ("uncased", {"seperator_token_id": None}, "eos"),
        ("uncased", {"token_type_count": 2}, "metadata"),
        ("uncased", {"token_type_count": None}, "metadata"),
    ],
)
@pytest.mark.parametrize("source_suffix", ["", ".gguf"])
def test_a_wrong_key_of_wordpiece_is_mended_by_its_remedy(berts, verify_copy, mended, name, keys, cause, source_suffix):
    source = berts / f"{name}{source_suffix}"
    result = verify_copy(berts / f"{name}.gguf", source, prefixed(keys))
    assert (places(result), places(mended(result, source))) == ([("file", cause, None)], [])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tokens": lambda tokens: [each.removeprefix("▁") for each in tokens]}, "vocabulary"),
        ({"tokens": assigned(500, "▁zebroid")}, "vocabulary"),
        ({"token_type": assigned(4, int(TokenType.NORMAL))}, "special_token"),
    ],
)
def test_a_wrong_piece_is_found(berts, verify_copy, keys, cause):
    assert places(verify_copy(berts / "uncased.gguf", berts / "uncased", prefixed(keys))) == [("file", cause, None)]


@pytest.mark.parametrize("source", ["cased", "cased.gguf"])
def test_keys_that_llama_cpp_ignores_for_wordpiece_are_at_most_warnings(berts, verify_copy, source):
    result = verify_copy(berts / "cased.gguf", berts / source, prefixed({"pre": "bert-bge", "add_bos_token": False}))
    assert (places(result), "file" in dict(warned(result))) == ([], True)


def test_an_added_token_that_llama_cpp_cannot_find_under_its_mark_is_a_fault(tmp_path, berts, verify_copy):
    source = change_tokenizer(shutil.copytree(berts / "cased", tmp_path / "m"), "zebroid", "<ent>")
    keys = convertible_vocabulary(open_generic(source)).metadata()
    assert places(verify_copy(berts / "cased.gguf", source, keys)) == []
    marked = [each.replace("<ent>", "▁<ent>") for each in keys["tokenizer.ggml.tokens"]]
    result = verify_copy(berts / "cased.gguf", source, keys | prefixed({"tokens": marked}))
    assert places(result) == [("file", "vocabulary", None)]


@pytest.mark.parametrize("source", ["cased", "cased.gguf"])
def test_a_bert_is_not_asked_where_it_stops_or_how_it_chats(berts, verify_copy, source):
    result = verify_copy(berts / "cased.gguf", berts / source, BROKEN_TEMPLATE | prefixed({"eot_token_id": 40}))
    assert places(result) == []
    assert any("only makes embeddings" in line for line in result.not_checked)


def test_a_decoder_is_taken_for_an_embedding_model_only_if_its_source_pools(tmp_path, verify_own):
    source, keys = write_checkpoint(tmp_path / "m"), BROKEN_TEMPLATE | {"llama.pooling_type": 3}
    assert places(verify_own(source, keys)) == [("file", "chat_template", None)]
    (source / "modules.json").write_text(json.dumps([{"type": "Pooling", "path": "1_Pooling"}]))
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode_lasttoken": True}))
    assert places(verify_own(source, keys)) == []


@pytest.mark.parametrize("keys", [{}, {"add_bos_token": False}])
def test_gemma4s_vocabulary_raises_no_alarm_whatever_it_says_of_bos(gemma4_vocabulary, verify_copy, keys):
    source, path = gemma4_vocabulary
    result = verify_copy(path, source, prefixed(keys))
    assert (places(result), warned(result)) == ([], [])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"merges": lambda merges: merges[::-1]}, "vocabulary"),
        ({"token_type": assigned(5, int(TokenType.NORMAL))}, "special_token"),
        ({"bos_token_id": 0}, "bos"),
    ],
)
def test_a_fault_in_gemma4s_vocabulary_is_found(gemma4_vocabulary, verify_copy, keys, cause):
    source, path = gemma4_vocabulary
    assert places(verify_copy(path, source, prefixed(keys))) == [("file", cause, None)]


def test_merges_under_a_kind_that_does_not_apply_them_are_mended_by_the_kind(gemma4_vocabulary, verify_copy, mended):
    source, path = gemma4_vocabulary
    result = verify_copy(path, source, prefixed({"model": "llama"}))
    assert [keys_of(each.remedy) for each in result.findings] == [prefixed({"model": "gemma4"})]
    assert places(mended(result, source)) == []
