import pytest

from logitproof.engines.probes import load_probes
from logitproof.errors import InputError
from logitproof.model.model import open_model
from tests.tiny import make_tokenizer, rewrite_gguf, write_jsonl

CHAT = {"messages": [{"role": "user", "content": "hi"}]}


def test_built_in_probes_are_cut_and_say_so(checkpoint):
    probes = load_probes(None, open_model(checkpoint), None, 2048)
    assert max(map(len, probes.token_ids.values())) == 64
    assert any("'long" in note and "to 64" in note for note in probes.left_out)


def test_only_messages_meet_the_template_and_a_lone_gguf_gives_the_same_ids(tmp_path, checkpoint, converted):
    path = write_jsonl(tmp_path / "p.jsonl", {"text": " the  22"}, CHAT)
    texts = [" the  22", "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"]
    for model in (checkpoint, converted()):
        found = load_probes(str(path), open_model(model), None, 64).token_ids
        assert list(found.values()) == [make_tokenizer().encode(text).ids for text in texts]


@pytest.mark.parametrize(
    ("record", "max_tokens", "message"),
    [
        ({"token_ids": [1] * 65}, 100, "more than the model's context of 64; split it"),
        ({"token_ids": [1] * 11}, 10, "limit of 10; add --max-tokens 11, or split it"),
        ({"token_ids": [320]}, 10, "outside the vocabulary"),
        (CHAT, 64, "no chat template"),
    ],
)
def test_a_users_prompt_is_refused_and_never_cut(tmp_path, converted, record, max_tokens, message):
    model = open_model(rewrite_gguf(converted(), tmp_path / "m.gguf", {"tokenizer.chat_template": None}))
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        load_probes(str(write_jsonl(tmp_path / "p.jsonl", record)), model, None, max_tokens)
