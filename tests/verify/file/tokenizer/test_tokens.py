import json
import shutil
import unicodedata

import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from logitproof import api
from logitproof.formats.gguf_reader import read_gguf
from logitproof.model.pretokenizers import PRETOKENIZERS, splitting_sample
from tests.headlines import verdicts
from tests.tiny import (
    assigned,
    change_tokenizer,
    edit_json,
    places,
    rewrite_gguf,
    warned,
    write_checkpoint,
    write_jsonl,
)

DECOMPOSED = "cafe\u0301"
QWEN_LIMITS = {("engine", "normalization"), ("engine", "special_token")}
RULES = {each.name: each for each in PRETOKENIZERS}


def with_trained_tokenizer(folder, splitter, whole_words=False):
    """Its merges cross every boundary, so that each way of splitting gives other ids."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=whole_words))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(".{1,6}"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=["<|im_start|>", "<|im_end|>"], **options)
    tokenizer.train_from_iterator([splitting_sample(), *["</s>"] * 500], trainer)
    tokenizer.pre_tokenizer = splitter
    tokenizer.save(str(write_checkpoint(folder, vocab_size=704) / "tokenizer.json"))
    return folder


@pytest.fixture
def like_qwen(tmp_path):
    """It normalizes to NFC, and has `</s>` as an ordinary token."""
    source = with_trained_tokenizer(tmp_path / "m", RULES["qwen2"].built())
    return change_tokenizer(source, AddedToken("<note>", special=True), normalizer=normalizers.NFC())


@pytest.fixture
def like_phi3(tmp_path, family_checkpoint):
    source = shutil.copytree(family_checkpoint("phi3"), tmp_path / "m")
    added = ["<|endoftext|>", "<|user|>", "<|assistant|>", "<|end|>", "<|system|>", "<|tool|>"]
    decoder = {504 + n: {"content": text, "special": True, "rstrip": n > 0} for n, text in enumerate(added)}
    controls = enumerate(["</s>", "<|im_start|>", "<|im_end|>", "<note>"], 2)
    decoder |= {n: {"content": text, "special": True, "rstrip": True} for n, text in controls}
    edit_json(source / "tokenizer_config.json", added_tokens_decoder=decoder)
    return source


def test_llama_cpps_limits_are_warnings_against_the_engine(like_qwen, verify_own):
    result = verify_own(like_qwen)
    assert (result.verdict, set(warned(result))) == ("pass", QWEN_LIMITS)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"tokenizer.ggml.pre": "llama-bpe"}, "pretokenizer"),
        ({"tokenizer.ggml.pre": None}, "pretokenizer"),
        ({"tokenizer.ggml.token_type": assigned(700, 1)}, "special_token"),
        ({"tokenizer.ggml.merges": lambda merges: merges[:40] + merges[41:]}, "vocabulary"),
    ],
)
def test_a_conversion_fault_is_found_beside_the_limits(like_qwen, verify_own, keys, cause):
    result = verify_own(like_qwen, keys)
    assert places(result) == [("file", cause, None)]
    assert ("engine", "normalization") in warned(result)


@pytest.mark.slow
@pytest.mark.parametrize(("text", "cause"), [(DECOMPOSED, "normalization"), ("a </s> b", "special_token")])
def test_a_limit_on_the_users_own_prompt_is_a_finding_that_its_remedy_mends(tmp_path, like_qwen, text, cause):
    api.convert(like_qwen, path := tmp_path / "m.gguf")

    def verify(record):
        return api.verify(path, source=like_qwen, prompts=write_jsonl(tmp_path / "p.jsonl", record))

    result = verify({"text": text})
    assert (verdicts(result), places(result)) == ("engine: fail; file: pass", [("engine", cause, None)])
    if "Normalize text" in result.findings[0].remedy:
        assert verify({"text": unicodedata.normalize("NFC", text)}).verdict == "pass"
    else:
        assert "send token ids" in result.findings[0].remedy
        assert verify({"token_ids": api.open_model(like_qwen).tokenize(text)}).verdict == "pass"


def test_an_engine_that_was_given_ids_is_not_blamed_for_llama_cpps_tokenizer(tmp_path, like_qwen, ids_file):
    api.convert(like_qwen, path := tmp_path / "m.gguf")
    api.trace(path, trace := tmp_path / "t.npz", backend="torch", prompts=ids_file)
    result = api.verify(path, source=like_qwen, engine=trace, prompts=write_jsonl(tmp_path / "p.jsonl", DECOMPOSED))
    assert (result.verdict, set(warned(result))) == ("pass", QWEN_LIMITS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tekken", "kimi-k2"])
def test_a_pattern_that_llama_cpp_only_approximates_converts_and_passes_with_a_warning(
    tmp_path, verify_own, mended, name
):
    source = with_trained_tokenizer(tmp_path / "m", RULES[name].built(), RULES[name].whole_words)
    result = verify_own(source)
    assert read_gguf(tmp_path / "own.gguf").metadata["tokenizer.ggml.pre"] == name
    assert result.verdict == "pass"
    assert ("engine", "pretokenizer") in warned(result)
    wrong = verify_own(source, {"tokenizer.ggml.pre": "llama-bpe"})
    assert (places(wrong), mended(wrong, source).verdict) == ([("file", "pretokenizer", None)], "pass")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    sorted(RULES.keys() - {"tekken", "kimi-k2", "gpt-4o", "falcon", "falcon3", "deepseek-llm", "deepseek-coder"}),
)
def test_under_each_name_of_a_rule_llama_cpp_splits_as_that_rule_does(tmp_path, verify_own, name):
    source = with_trained_tokenizer(tmp_path / "m", RULES[name].built(), RULES[name].whole_words)
    result = verify_own(source, {"tokenizer.ggml.pre": RULES[name].names.split()[-1]})
    assert read_gguf(tmp_path / "own.gguf").metadata["tokenizer.ggml.pre"] == name
    assert result.verdict == "pass"
    assert ("engine", "pretokenizer") not in warned(result)


def test_a_rule_that_we_do_not_recognize_is_looked_for_in_llama_cpp(tmp_path, converted, ids_file, mended):
    source = write_checkpoint(tmp_path / "m")
    steps = [pre_tokenizers.Split("水", "merged_with_previous"), RULES["smollm"].built()]
    change_tokenizer(source, pre_tokenizer=pre_tokenizers.Sequence([steps[0], *(steps[1][n] for n in range(3))]))
    assert api.verify(converted(), source=source, engine="none", prompts=ids_file).verdict == "pass"
    path = rewrite_gguf(converted(), tmp_path / "changed.gguf", {"tokenizer.ggml.pre": "gpt-2"})
    result = api.verify(path, source=source, engine="none", prompts=ids_file)
    assert (places(result), mended(result, source).verdict) == ([("file", "pretokenizer", None)], "pass")


def test_only_the_files_name_makes_special_tokens_swallow_white_space(like_phi3, verify_own, mended):
    assert verify_own(like_phi3).verdict == "pass"
    result = verify_own(like_phi3, {"general.name": "Mini 4k Instruct"})
    assert [(each.cause, each.remedy) for each in result.findings] == [("special_token", 'Set general.name to "phi3".')]
    assert mended(result, like_phi3).verdict == "pass"


def test_that_name_is_a_fault_on_any_other_model(checkpoint, verify_changed, mended):
    result = verify_changed({"general.name": "Distilled from Phi-3"})
    assert (places(result), mended(result, checkpoint).verdict) == ([("file", "metadata", None)], "pass")


def test_one_token_that_swallows_white_space_is_a_limit(tmp_path, verify_own):
    source = change_tokenizer(write_checkpoint(tmp_path / "m"), AddedToken("<|user|>", rstrip=True, special=True))
    result = verify_own(source)
    assert (result.verdict, warned(result)) == ("pass", [("engine", "special_token")])


def test_a_type_that_llama_cpp_repairs_by_spelling_is_a_warning(verify_changed):
    result = verify_changed({"tokenizer.ggml.token_type": assigned(2, 1)})
    assert (result.verdict, warned(result)) == ("pass", [("file", "special_token")])


@pytest.fixture
def like_gemma(tmp_path, family_checkpoint):
    """Runs of spaces are added tokens, which `tokenizer.json` spells with SentencePiece's mark."""
    source = shutil.copytree(family_checkpoint("gemma3_text"), tmp_path / "m")
    edit_json(source / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    transformers.AutoTokenizer.from_pretrained(source).backend_tokenizer.save(str(source / "tokenizer.json"))
    (source / "tokenizer.model").unlink()
    edit_json(source / "tokenizer.json", pre_tokenizer=None)
    return change_tokenizer(source, AddedToken("▁▁", normalized=True), normalizer=normalizers.Replace(" ", "▁"))


def test_added_tokens_of_spaces_raise_no_alarm(like_gemma, verify_own):
    assert verify_own(like_gemma).verdict == "pass"


def test_a_sentencepiece_vocabulary_may_be_stored_with_merges(like_gemma, verify_own):
    merges = [" ".join(pair) for pair in json.loads((like_gemma / "tokenizer.json").read_text())["model"]["merges"]]
    keys = {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.pre": None, "tokenizer.ggml.scores": None}
    assert verify_own(like_gemma, keys | {"tokenizer.ggml.merges": merges}).verdict == "pass"
    assert places(verify_own(like_gemma, keys | {"tokenizer.ggml.merges": merges[1:]})) == [
        ("file", "vocabulary", None)
    ]


def test_an_ordinary_piece_typed_as_an_added_one_is_found_though_no_probe_holds_it(family_checkpoint, verify_own):
    result = verify_own(family_checkpoint("mistral"), {"tokenizer.ggml.token_type": assigned(503, 4)})
    assert places(result) == [("file", "special_token", None)]
