import json

import pytest
import transformers

from logitproof.engines.probes import CHAT_PROBES
from logitproof.errors import InputError
from logitproof.formats.prompts import prompt_from, read_prompts
from logitproof.model.chat import render_chat
from logitproof.model.vocabulary import Vocabulary

CHAT = prompt_from({"messages": [{"role": "user", "content": "<é> {{ 1 + 1 }}"}]}, "chat")


def test_renders_as_transformers_does(checkpoint):
    template = (
        "{{ bos_token }}\n  {% for m in messages %}\n{% generation %}{{ m | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{% if add_generation_prompt %}go\n{% endif %}\n"
    )
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint).apply_chat_template(
        [message.as_given() for message in CHAT.messages],
        chat_template=template,
        tokenize=False,
        add_generation_prompt=True,
    )
    assert render_chat(Vocabulary(tokens=["<|im_start|>"], bos=0, chat_template=template), CHAT) == theirs


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('no') }}", "failed: no"),
        ("{% if %}", "failed"),
        ("{{ '\\ud800' }}", "surrogate"),
        ("{{ 9 ** 99999999 }}", "too large"),
        ("{{ 'a' * 10 ** 10 }}", "too large"),
        ("{# #}", "renders nothing"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
    ],
)
def test_a_template_cannot_leave_the_sandbox_or_crash_us(template, message):
    with pytest.raises(InputError, match=message):
        render_chat(Vocabulary(chat_template=template), CHAT)


def test_tools_calls_reasoning_and_switches_render_as_in_transformers(checkpoint):
    template = (
        "{{ tools | tojson }}{{ enable_thinking }}{% for m in messages %}{{ m.role }}{{ m.reasoning_content }}"
        "{% if m.content is string %}{{ m.content }}{% else %}{{ m.content | map(attribute='text') | join }}{% endif %}"
        "{% for call in m.tool_calls %}{{ call.id }}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint)
    for line, chat in zip(CHAT_PROBES.read_text().splitlines(), read_prompts(CHAT_PROBES), strict=True):
        record = json.loads(line)
        options = {"tools": record.get("tools"), **record.get("chat_template_kwargs", {})}
        expected = theirs.apply_chat_template(record["messages"], chat_template=template, tokenize=False, **options)
        assert render_chat(Vocabulary(chat_template=template), chat) == expected, chat.name


def test_parts_and_arguments_are_given_in_the_form_that_the_template_takes():
    call = {"function": {"name": "f", "arguments": {"x": 1}}}
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    chat = prompt_from({"messages": [{"role": "assistant", "content": parts, "tool_calls": [call]}]}, "chat")
    template = "{{ messages[0].content }}{{ ' ' + messages[0].tool_calls[0].function.arguments }}"
    assert render_chat(Vocabulary(chat_template=template), chat) == 'a\nb {"x": 1}'


def test_a_messages_key_that_the_template_does_not_read_is_never_dropped():
    chat = prompt_from({"messages": [{"role": "user", "content": "a", "mood": "glad"}]}, "chat")
    assert render_chat(Vocabulary(chat_template="{{ messages[0].mood }}"), chat) == "glad"
    with pytest.raises(InputError, match="the key 'mood'"):
        render_chat(Vocabulary(chat_template="{{ messages[0].content }}"), chat)
