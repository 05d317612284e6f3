import pytest

from logitproof import api
from logitproof.formats.gguf_reader import read_gguf
from tests.tiny import TEMPLATE, edit_json, places, rewrite_gguf, warned, write_checkpoint

KEY = "tokenizer.chat_template"
WRONG = [("file", "chat_template", None)]


@pytest.mark.parametrize(
    "part",
    [
        "{% if messages[0].role == 'system' and messages | length > 4 %}x{% endif %}",
        "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}",
        "{% for m in messages if m.tool_calls %}{{ m.tool_calls[1:] | map(attribute='id') | join }}{% endfor %}",
        "{% for m in messages if m.role == 'tool' %}<result>{% endfor %}",
        "{% for m in messages[:-1] %}{{ m.reasoning_content }}{% endfor %}",
        "{% for m in messages if '</think>' in m.content %}x{% endfor %}",
        "{% for each in documents or [] %}{{ each.text }}{% endfor %}",
        "{% set seen = [] %}{% for m in messages if m.tool_calls %}{{ seen.append(m) or 'call' }}{% endfor %}",
        "{% if enable_thinking is true %}<think>{% endif %}",
        "{% if enable_thinking is false %}<think></think>{% endif %}",
    ],
)
def test_a_part_that_the_file_lost_is_found(tmp_path, converted, ids_file, part):
    edit_json(write_checkpoint(tmp_path / "m") / "tokenizer_config.json", chat_template=part + TEMPLATE)
    assert places(api.verify(converted(), source=tmp_path / "m", engine="none", prompts=ids_file)) == WRONG


@pytest.mark.slow
@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates_are_converted_and_compared(tmp_path, verify_own, as_files):
    source, with_tools = write_checkpoint(tmp_path / "m"), "{{ tools | tojson }}" + TEMPLATE
    if as_files:
        (source / "chat_template.jinja").write_text(TEMPLATE)
        (source / "additional_chat_templates").mkdir()
        (source / "additional_chat_templates" / "tool_use.jinja").write_text(with_tools)
    else:
        named = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": with_tools}]
        edit_json(source / "tokenizer_config.json", chat_template=named)
    assert verify_own(source).verdict == "pass"
    assert read_gguf(tmp_path / "own.gguf").metadata[f"{KEY}.tool_use"] == with_tools
    for value in (None, TEMPLATE):
        assert places(verify_own(source, {f"{KEY}.tool_use": value})) == WRONG


def test_a_template_for_tools_that_only_the_file_has_is_what_llama_cpp_would_use(checkpoint, verify_changed, mended):
    result = verify_changed({f"{KEY}.tool_use": "x" + TEMPLATE})
    assert (places(result), mended(result, checkpoint).verdict) == (WRONG, "pass")


@pytest.mark.slow
@pytest.mark.parametrize(
    "template", ["{% for m in messages %}", "{{ messages[0].content + 1 }}", "{{ 9 ** 99999999 }}"]
)
def test_without_a_source_a_template_that_cannot_work_is_found(tmp_path, converted, template):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {KEY: template})
    result = api.verify(path, engine="numpy")
    assert places(result) == WRONG
    assert result.findings[0].remedy.startswith(f"Copy the model's own template into {KEY}")
    assert api.verify(rewrite_gguf(path, tmp_path / "mended.gguf", {KEY: TEMPLATE}), engine="numpy").verdict == "pass"


def test_a_flaw_that_the_source_shares_is_a_warning_where_no_llama_server_refuses_it(tmp_path, verify_own, monkeypatch):
    monkeypatch.setenv("PATH", "")
    edit_json(write_checkpoint(tmp_path / "m") / "tokenizer_config.json", chat_template="{% for")
    result = verify_own(tmp_path / "m")
    assert (result.verdict, warned(result)) == ("pass", [("file", "chat_template")])


def test_but_not_where_the_source_has_no_template(tmp_path, verify_own):
    edit_json(write_checkpoint(tmp_path / "m") / "tokenizer_config.json", chat_template=None)
    assert places(verify_own(tmp_path / "m", {KEY: "{% for"})) == WRONG


def test_a_doubled_bos_hides_no_second_fault(verify_changed):
    result = verify_changed({KEY: "{{ bos_token }}{% if tools %}x{% endif %}" + TEMPLATE})
    assert [found.cause for found in result.findings] == ["bos", "chat_template"]


def test_a_changed_template_is_unsettled_where_the_source_cannot_be_rendered(tmp_path, verify_own):
    template = "{% if tools %}{{ tools + 1 }}{% endif %}" + TEMPLATE
    edit_json(write_checkpoint(tmp_path / "m") / "tokenizer_config.json", chat_template=template)
    assert [verify_own(tmp_path / "m", {KEY: each}).verdict for each in (template, TEMPLATE)] == [
        "pass",
        "inconclusive",
    ]


def test_a_template_that_needs_a_variable_from_the_caller_is_a_warning(tmp_path, converted, ids_file):
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {KEY: "{{ 'Functions: ' + functions }}" + TEMPLATE})
    result = api.verify(path, engine="numpy", prompts=ids_file)
    assert (result.verdict, warned(result)[0]) == ("pass", ("file", "chat_template"))
