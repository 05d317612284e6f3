import json
from contextlib import closing

import pytest
from tokenizers import AddedToken

from logitproof import api
from logitproof.engines.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.formats.gguf_reader import read_gguf
from logitproof.model.vocabulary import STOP_SPELLINGS
from tests.tiny import TEMPLATE, change_tokenizer, edit_json, places, rewrite_gguf, warned, write_checkpoint

EOS, EOT = "tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id"
NOTE = 3


def stopping_at(folder, stops, *added, listed_in="generation_config.json"):
    source = change_tokenizer(
        write_checkpoint(folder, vocab_size=330), *(AddedToken(each, special=True) for each in added)
    )
    if not (source / listed_in).exists():
        (source / listed_in).write_text(json.dumps({}))
    edit_json(source / listed_in, eos_token_id=stops)
    return source


@pytest.mark.parametrize("listed_in", ["generation_config.json", "config.json"])
def test_a_second_stop_token_that_was_lost_is_found(tmp_path, verify_own, mended, listed_in):
    source = stopping_at(tmp_path / "m", [2, NOTE], listed_in=listed_in)
    assert verify_own(source).verdict == "pass"
    result = verify_own(source, {EOT: None})
    assert (places(result), mended(result, source).verdict) == ([("file", "eos", None)], "pass")


def test_either_of_the_sources_stops_may_be_eos_where_llama_cpp_stops_at_both(tmp_path, verify_own):
    result = verify_own(stopping_at(tmp_path / "m", [2, 300], "<end_of_turn>"), {EOS: 300})
    assert (result.verdict, result.warnings) == ("pass", [])


def test_but_not_where_the_template_writes_eos(tmp_path, verify_own, mended):
    source = stopping_at(tmp_path / "m", [2, 300], "<end_of_turn>")
    edit_json(source / "tokenizer_config.json", chat_template=TEMPLATE.replace("<|im_end|>", "{{ eos_token }}"))
    result = verify_own(source, {EOS: 300})
    assert (places(result), mended(result, source).verdict) == ([("file", "eos", None)], "pass")


@pytest.mark.parametrize("eos", [0, None])
def test_the_eos_key_must_be_a_stop_though_llama_cpp_goes_by_spelling_too(
    tmp_path, checkpoint, converted, ids_file, mended, eos
):
    path = rewrite_gguf(converted(), tmp_path / "changed.gguf", {EOS: eos})
    for source in (checkpoint, converted()):
        result = api.verify(path, source=source, engine="none", prompts=ids_file)
        assert (places(result), mended(result, source).verdict) == ([("file", "eos", None)], "pass")
        assert "programs that go by this key never stop at '<|im_end|>'" in result.findings[0].detail


def test_a_parent_also_stops_at_the_end_of_its_turn(tmp_path, converted, ids_file):
    parent = rewrite_gguf(converted(), tmp_path / "parent.gguf", {EOS: 0})
    assert api.verify(converted(), source=parent, engine="none", prompts=ids_file).verdict == "pass"


def test_more_stops_than_any_gguf_can_hold_are_the_engines_fault(tmp_path, verify_own):
    source = stopping_at(tmp_path / "m", [2, NOTE, 300, 301, 302], "<a>", "<b>", "<c>")
    assert places(verify_own(source)) == [("engine", "eos", None)]
    edit_json(source / "generation_config.json", eos_token_id=[2, NOTE, 300, 301])
    assert verify_own(source).verdict == "pass"


def test_a_spare_token_that_only_the_config_lists_is_a_warning(tmp_path, verify_own):
    result = verify_own(stopping_at(tmp_path / "m", [2, 300], "<|reserved_4|>", listed_in="config.json"))
    assert (result.verdict, warned(result)) == ("pass", [("file", "eos")])


@pytest.mark.parametrize("left_out", [(), ("<|tool_response>", "<|call|>", "<|calls|>")])
def test_our_list_of_spellings_is_llama_cpps(tmp_path, left_out):
    api.convert(stopping_at(tmp_path / "m", [2], *sorted(STOP_SPELLINGS - {*left_out})), tmp_path / "m.gguf")
    with closing(LlamaCppTokenizer(read_gguf(tmp_path / "m.gguf"))) as tokenizer:
        assert tokenizer.vocabulary.stops() == tokenizer.roles().stops


def test_without_a_source_an_end_of_turn_that_does_not_stop_is_found(tmp_path, converted, ids_file, mended):
    keys = {"tokenizer.chat_template": TEMPLATE.replace("<|im_end|>", "<note>")}
    result = api.verify(rewrite_gguf(converted(), tmp_path / "changed.gguf", keys), prompts=ids_file)
    assert (places(result), mended(result, None, "llamacpp").verdict) == ([("file", "eos", None)], "pass")


@pytest.mark.parametrize(
    ("template", "verdict"),
    [
        (TEMPLATE.replace("<|im_end|>", "<|no_such_token|>"), "fail"),
        (TEMPLATE.replace("<|im_end|>", "<note><|im_end|>"), "pass"),
        ("{% for m in messages %}<note>{{ m.role }}: {{ m.content }}\n{% endfor %}", "pass"),
    ],
)
def test_other_ways_to_end_a_turn(tmp_path, converted, ids_file, template, verdict):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    assert api.verify(path, engine="numpy", prompts=ids_file).verdict == verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [{EOS: None}, {EOS: 99999}, {"tokenizer.ggml.fim_pad_token_id": 17}, {"tokenizer.ggml.suppress_tokens": [2]}],
    ids=["no EOS", "EOS outside the vocabulary", "a letter as a mark", "EOS suppressed"],
)
def test_other_keys_that_change_where_generation_stops(tmp_path, checkpoint, converted, ids_file, mended, keys):
    path = rewrite_gguf(converted(), tmp_path / "changed.gguf", keys)
    with closing(LlamaCppTokenizer(read_gguf(path))) as tokenizer:
        assert tokenizer.vocabulary.stops() == tokenizer.roles().stops
    for source in (checkpoint, converted()):
        result = api.verify(path, source=source, engine="none", prompts=ids_file)
        assert (places(result), mended(result, source).verdict) == ([("file", "eos", None)], "pass")


@pytest.mark.parametrize(("eos", "cause"), [(None, "eos"), (99999, "metadata")])
def test_without_a_source_a_file_that_names_no_real_eos_is_found(tmp_path, converted, ids_file, eos, cause):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {EOS: eos})
    assert places(api.verify(path, engine="numpy", prompts=ids_file)) == [("file", cause, None)]


def test_suppressed_tokens_are_converted_and_their_loss_is_a_warning(tmp_path, verify_own):
    edit_json((source := stopping_at(tmp_path / "m", [2])) / "generation_config.json", suppress_tokens=[NOTE])
    assert verify_own(source).warnings == []
    assert warned(verify_own(source, {"tokenizer.ggml.suppress_tokens": None})) == [("file", "special_token")]
