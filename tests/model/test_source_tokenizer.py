import json
import shutil

import pytest
from gguf import TokenType

from logitproof.errors import UnsupportedError
from logitproof.formats.gguf_reader import read_gguf
from logitproof.model.generic_family import open_generic
from logitproof.model.pretokenizers import PRETOKENIZERS
from logitproof.model.source_tokenizer import convertible_vocabulary
from tests.tiny import change_tokenizer, edit_json, write_checkpoint


def written(source):
    return convertible_vocabulary(open_generic(source)).metadata()


def differences(source):
    """The keys in which our vocabulary differs from the one that llama.cpp's converter wrote, with our values."""
    ours, metadata = written(source), read_gguf(source.with_suffix(".gguf")).metadata
    theirs = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    return {
        key.removeprefix("tokenizer.ggml."): ours.get(key) for key in ours | theirs if ours.get(key) != theirs.get(key)
    }


@pytest.fixture
def own_bert(tmp_path, berts):
    return shutil.copytree(berts / "uncased", tmp_path / "m")


@pytest.mark.parametrize("name", ["uncased", "cased"])
def test_wordpiece_is_written_as_llama_cpps_converter_writes_it_but_for_a_name_that_nothing_reads(berts, name):
    assert differences(berts / name) == {"pre": "default"}


def test_gemma4s_vocabulary_is_written_as_llama_cpps_converter_writes_it(gemma4_vocabulary):
    assert differences(gemma4_vocabulary[0]) == {"add_eos_token": False}


def test_a_bert_with_only_a_list_of_pieces_has_the_same_vocabulary(own_bert):
    wanted, ids = written(own_bert), json.loads((own_bert / "tokenizer.json").read_text())["model"]["vocab"]
    (own_bert / "vocab.txt").write_text("".join(f"{piece}\n" for piece in sorted(ids, key=ids.get)))
    (own_bert / "tokenizer.json").unlink()
    assert written(own_bert) == wanted
    assert own_bert / "vocab.txt" in open_generic(own_bert).files
    edit_json(own_bert / "tokenizer_config.json", tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(UnsupportedError, match=r"neither tokenizer\.json"):
        written(own_bert)


def test_a_bert_without_a_tokenizer_still_counts_its_segment_types(own_bert):
    for path in own_bert.glob("tokenizer*"):
        path.unlink()
    assert written(own_bert) == {"tokenizer.ggml.model": "none", "tokenizer.ggml.token_type_count": 3}


def test_of_the_added_tokens_only_plain_words_get_the_mark_that_starts_a_word(own_bert):
    keys = written(change_tokenizer(own_bert, "zebroid", "<ent>"))
    added = zip(keys["tokenizer.ggml.tokens"], keys["tokenizer.ggml.token_type"], strict=True)
    assert [text for text, kind in added if kind == TokenType.USER_DEFINED] == ["▁zebroid", "<ent>"]


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        *(("gpt2", "gpt-2"), ("gpt_neox", "olmo"), ("olmo2", "dbrx"), ("granite", "refact")),
        *(("granitemoehybrid", "dbrx"), ("glm4_moe_lite", "glm4"), ("lfm2", "lfm2"), ("smollm3", "smaug-bpe")),
    ],
)
def test_of_a_rules_names_a_family_gets_the_one_that_llama_cpps_converter_gives_it(tmp_path, model_type, name):
    rule = next(each for each in PRETOKENIZERS if name in each.names.split())
    source = change_tokenizer(write_checkpoint(tmp_path / "m", model_type=model_type), pre_tokenizer=rule.built())
    model = json.loads((source / "tokenizer.json").read_text())["model"]
    edit_json(source / "tokenizer.json", model=model | {"ignore_merges": rule.whole_words})
    assert written(source)["tokenizer.ggml.pre"] == name


def test_a_vocabulary_that_only_the_models_code_can_run_is_refused_with_a_way_out(tmp_path):
    source = write_checkpoint(tmp_path / "m", tokenizer=False)
    (source / "qwen.tiktoken").write_text("IQ== 0\n")
    with pytest.raises(UnsupportedError, match=r"put a tokenizer\.json beside it"):
        written(source)
