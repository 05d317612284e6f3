"""Against the real llama-server on the PATH."""

import os
import re
import shutil
from pathlib import Path

import pytest

from logitproof import api
from logitproof.engines.llamacpp.stand_in import knows_architecture
from logitproof.evidence.manifest import read_manifest
from tests.tiny import (
    TEMPLATE,
    as_architecture,
    edit_json,
    places,
    rewrite_gguf,
    warned,
    write_checkpoint,
    write_jsonl,
)

pytestmark = pytest.mark.slow
KEY = "tokenizer.chat_template"
WRONG = [("engine", "chat_template", None)]
UNKNOWN_METHOD = TEMPLATE.replace("m.content", "m.content.partition('</think>')[0]")


@pytest.fixture
def server():
    if not (found := shutil.which("llama-server")):
        pytest.skip("llama-server is not on the PATH")
    return Path(found)


@pytest.fixture
def with_template(tmp_path, converted, ids_file):
    def verify(template, engine="none", prompts=ids_file, **options):
        path = rewrite_gguf(converted(), tmp_path / "m.gguf", {KEY: template})
        return api.verify(path, source=path, engine=engine, prompts=prompts, **options)

    return verify


def put_on_the_path(folder, script, monkeypatch):
    (folder / "llama-server").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "llama-server").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (UNKNOWN_METHOD, "does not start with this chat template: .*partition"),
        (TEMPLATE.replace("m.content", "m.content ~ none"), "leaves out 'None'"),
        ("{% if tools %}{{ [3, 2] | min }}{% endif %}" + TEMPLATE, "chat 'tools.*filter 'min'"),
        ("{% for", "does not start"),
    ],
    ids=["an unknown method", "another text", "only with tools", "no template at all"],
)
def test_a_faithful_template_that_llama_cpp_gets_wrong_is_found(tmp_path, server, verify_own, template, shown):
    edit_json(write_checkpoint(tmp_path / "m") / "tokenizer_config.json", chat_template=template)
    result = verify_own(tmp_path / "m")
    assert places(result) == WRONG
    assert re.search(shown, result.findings[0].detail)


@pytest.mark.parametrize(
    "part",
    [
        "{{ bos_token }}{{ eos_token }}",
        "{{ strftime_now('%A, %d/%m/%y %H:%M') }}",
        "{% if date_string is not defined %}{% set date_string = '26 Jul 2024' %}{% endif %}{{ date_string }}",
        "{% if enable_thinking %}<think>{% endif %}",
        "{{ tools | tojson if tools }}{% for m in messages if m.tool_calls %}{{ m.tool_calls[0].id }}{% endfor %}",
        "{% for m in messages %}{{ m.thinking }}{% endfor %}",
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system message') }}{% endif %}",
    ],
)
def test_what_a_server_decides_by_itself_is_no_fault(server, with_template, part):
    result = with_template(part + TEMPLATE)
    assert (result.verdict, result.warnings) == ("pass", [])
    assert "chats as transformers does" in str(result.summary)


def test_the_users_own_chats_are_asked_too(tmp_path, server, with_template):
    template = "{% if messages[0].content == 'Hi' %}{{ '' ~ none }}{% endif %}" + TEMPLATE
    chats = write_jsonl(tmp_path / "chats.jsonl", {"messages": [{"role": "user", "content": "Hi"}]})
    assert (with_template(template).verdict, places(with_template(template, prompts=chats))) == ("pass", WRONG)


def test_a_chat_that_the_server_rewrites_is_a_warning(tmp_path, server, with_template):
    chats = write_jsonl(tmp_path / "chats.jsonl", {"messages": [{"role": "developer", "content": "Hi"}]})
    result = with_template(TEMPLATE, prompts=chats)
    assert (result.verdict, warned(result)) == ("pass", [("engine", "chat_template")])


def test_the_server_of_the_given_build_comes_before_the_one_on_the_path(tmp_path, server, with_template, monkeypatch):
    put_on_the_path(tmp_path, "exit 1", monkeypatch)
    assert places(with_template(UNKNOWN_METHOD, engine=server.resolve().parents[1])) == WRONG


def test_the_users_own_settings_do_not_reach_the_server(server, with_template, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE", "llama3")
    monkeypatch.setenv("LLAMA_API_KEY", "sesame")
    assert "chats as transformers does" in str(with_template("Not asked before. " + TEMPLATE).summary)


@pytest.mark.parametrize(("script", "reason"), [(None, "no llama-server was found"), ("exit 1", "a plain template")])
def test_without_a_working_server_it_is_named_as_not_checked(tmp_path, with_template, monkeypatch, script, reason):
    monkeypatch.setenv("PATH", "")
    if script:
        put_on_the_path(tmp_path, script, monkeypatch)
    result = with_template(UNKNOWN_METHOD)
    assert result.verdict == "pass"
    assert any("own template engine" in line and reason in line for line in result.not_checked)


def test_a_server_that_is_too_old_for_the_architecture_is_not_held_to_its_template(tmp_path, server, converted):
    assert knows_architecture(server, "gemma3")
    path = as_architecture(converted(), tmp_path / "new.gguf", "not-invented-yet")
    path = rewrite_gguf(path, tmp_path / "m.gguf", {KEY: UNKNOWN_METHOD})
    result = api.verify(path, source=path, engine="none")
    assert not result.findings
    assert "too old for the architecture" in str(result.not_checked)


def test_another_server_is_another_run(tmp_path, server, with_template, monkeypatch):
    def key(name):
        with_template(TEMPLATE, folder=tmp_path / name)
        return read_manifest(tmp_path / name).key

    keys = [key("first"), key("again")]
    put_on_the_path(tmp_path, f'exec "{server}" "$@"', monkeypatch)
    keys.append(key("another"))
    monkeypatch.setenv("PATH", "")
    keys.append(key("none"))
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3
