import numpy as np
import pytest

from logitproof import api
from logitproof.results.logits import logit_distance
from tests.tiny import TOKEN_IDS, make_tokenizer


def test_the_public_surface():
    first = "ablate assert_conforms calibrate conform convert kit kit_models open_model"
    names = f"{first} quality quantize record repair trace verify"
    assert api.__all__ == ["Finding", "LogitproofError", "Model", "Result", *names.split()]
    assert {name for name in dir(api.Model) if name[0] != "_"} == {"layers", "taps", "tokenize", "trace"}


def test_text_and_chats_are_tokenized_alike_from_a_checkpoint_and_a_gguf(checkpoint, converted):
    chat = [{"role": "user", "content": "the tide"}]
    rendered = "<|im_start|>user\nthe tide<|im_end|>\n<|im_start|>assistant\n"
    for model in (api.open_model(checkpoint), api.open_model(converted())):
        assert model.tokenize("the tide") == make_tokenizer().encode("the tide").ids
        assert model.tokenize(chat) == make_tokenizer().encode(rendered).ids
        np.testing.assert_array_equal(*(model.trace(each)["logits"] for each in ("the", model.tokenize("the"))))


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_an_edit_gives_what_the_sweep_gives_and_changes_no_weight(converted, ids_file, backend):
    model = api.open_model(converted("q8_0"))
    before = model.trace(np.array(TOKEN_IDS), backend=backend)["logits"]
    edited = model.trace(TOKEN_IDS, taps=["ffn_out", "logits"], edits={"blk.1.ffn_out": lambda _: 0}, backend=backend)
    assert list(edited) == ["blk.0.ffn_out", "blk.1.ffn_out", "logits"]
    assert (edited["blk.0.ffn_out"].any(), edited["blk.1.ffn_out"].any()) == (True, False)
    (swept,) = api.ablate(converted("q8_0"), components="blk.1.ffn", prompts=ids_file).as_dict()["components"]
    assert logit_distance(before, edited["logits"]).kl.mean() == pytest.approx(swept["kl"], rel=1e-3)

    model.trace(TOKEN_IDS, edits={"*_norm": lambda x: np.negative(x, out=x), "embed": lambda x: x + 1}, backend=backend)
    np.testing.assert_array_equal(model.trace(TOKEN_IDS, backend=backend)["logits"], before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": [1] * 65}, "65 tokens"),
        ({"prompt": [[1, 2]]}, "one row of integer"),
        ({"prompt": []}, "the prompt"),
        ({"taps": "blk.9.q"}, "no tap matches"),
        ({"edits": {"blk.0.qq": abs}}, "no tap matches"),
        ({"edits": {"q": abs, "blk.0.q": abs}}, "two edits match blk.0.q"),
        ({"edits": {"q": lambda x: x.fill(0)}}, "returned nothing"),
        ({"edits": {"q": lambda x: x[:, :3]}}, r"fit the shape \(24, 64\)"),
        ({"backend": "llamacpp"}, "choose numpy or torch"),
    ],
)
def test_bad_arguments_name_the_cause(checkpoint, arguments, message):
    with pytest.raises(api.LogitproofError, match=message):
        api.open_model(checkpoint).trace(**{"prompt": TOKEN_IDS} | arguments)
