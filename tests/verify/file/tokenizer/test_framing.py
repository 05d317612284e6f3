import pytest
from tokenizers import processors

from tests.tiny import change_tokenizer, edit_json, places, warned, write_checkpoint


def adding(folder, single):
    special = [("<|endoftext|>", 0), ("<|im_start|>", 1), ("<|im_end|>", 2)]
    frame = processors.TemplateProcessing(single=single, special_tokens=special)
    return change_tokenizer(write_checkpoint(folder), post_processor=frame)


@pytest.mark.slow
@pytest.mark.parametrize("in_file", [True, False, None])
@pytest.mark.parametrize("in_config", [True, False])
def test_where_the_source_disagrees_with_itself_a_file_may_follow_either(tmp_path, verify_own, in_config, in_file):
    source = adding(tmp_path / "m", "$A" if in_config else "<|im_start|> $A")
    edit_json(source / "tokenizer_config.json", add_bos_token=in_config)
    result = verify_own(source, {"tokenizer.ggml.add_bos_token": in_file})
    assert (result.verdict, warned(result)) == ("pass", [("file", "bos")])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"bos_token_id": 0}, "bos"), ({"add_eos_token": None}, "eos"), ({"add_bos_token": False}, "bos")],
)
def test_another_frame_is_mended_by_its_key(tmp_path, verify_own, mended, keys, cause):
    source = adding(tmp_path / "m", "<|im_start|> $A <|im_end|>")
    result = verify_own(source, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert (places(result), mended(result, source).verdict) == ([("file", cause, None)], "pass")


def test_two_tokens_before_a_text_are_more_than_a_gguf_can_add(tmp_path, verify_own):
    result = verify_own(adding(tmp_path / "m", "<|im_start|> <|endoftext|> $A"))
    assert (result.verdict, warned(result)) == ("pass", [("engine", "bos")])
