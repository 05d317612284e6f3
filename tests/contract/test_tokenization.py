import pytest

from logitproof.engines import probes
from logitproof.model import json_tokenizer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["tokenizer_dual_source_agreement", "raw_prompt_identity"])
def test_passes_on_the_real_model(run_check, name):
    assert run_check(name).verdict == "pass"


def test_agreement_fails_on_another_pretokenizer(monkeypatch, assert_broken):
    monkeypatch.setattr(json_tokenizer, "pretokenizer_name", lambda *_: "gpt-2")
    assert_broken("tokenizer_dual_source_agreement", "spaces before digits (line 1), parsed: the ids")


def test_identity_fails_when_a_rendered_chat_is_trimmed(monkeypatch, assert_broken):
    real = probes.render_chat
    monkeypatch.setattr(probes, "render_chat", lambda *arguments: real(*arguments).strip())
    assert_broken("raw_prompt_identity", "chat (line 5): as transformers renders")
