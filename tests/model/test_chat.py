import pytest
import transformers

from logitproof.errors import InputError
from logitproof.formats.prompts import prompt_from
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
        ("{# #}", "renders nothing"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
    ],
)
def test_a_template_cannot_leave_the_sandbox_or_crash_us(template, message):
    with pytest.raises(InputError, match=message):
        render_chat(Vocabulary(chat_template=template), CHAT)
