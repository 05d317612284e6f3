"""Asks the same questions of a release, to record its answers, and of today's code. It uses nothing private."""

import inspect
import io
import json
import re
import shlex
import sys
import tarfile
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import entry_points

import yaml

from logitproof import api
from tests.releases.models import write_model

_FIXED = {"verdict", "blame", "cause", "layer", "tap", "engine", "file", "name", "kind", "index", "passed"}
_FIXED |= {"baseline", "steered", "runnable", "exit_code"}
_FIXED_LISTS = {"findings", "repaired", "left"}
_FREE = {"headline", "summary", "not_checked", "detail", "remedy", "time", "error"}


def logitproof(*arguments):
    """Runs the installed command in this process. Returns its exit code, its output and its errors."""
    (script,) = entry_points(group="console_scripts", name="logitproof")
    before, sys.argv = sys.argv, ["logitproof", *map(str, arguments)]
    code = 0
    with redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        try:
            script.load()()
        except SystemExit as stop:
            code = stop.code or 0
        finally:
            sys.argv = before
    return code, output.getvalue(), errors.getvalue()


def answer(line, **run_ids):
    code, output, errors = logitproof(*shlex.split(line.format(**run_ids)), "--json")
    assert output, errors
    return code, json.loads(output)


def write_inputs(folder):
    write_model(folder / "source", "llama")
    (write_model(folder / "untokenized", "llama") / "tokenizer.json").rename(folder / "untokenized" / "vocab.json")
    phrases = ["the tide is in", "another ferry", "in the winter", "the other harbour"]
    for name, lines in (("prompts", phrases[:2]), ("negative", phrases), ("positive", map(str.upper, phrases))):
        (folder / f"{name}.txt").write_text("\n".join(lines))
    (folder / "text.txt").write_text(", ".join(phrases * 8))


def unpack(release, folder):
    """Makes `folder` the workspace that the release left, with the files that it wrote there."""
    with tarfile.open(release.folder / "workspace.tar.xz") as archive:
        for member in archive:
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    write_inputs(folder)


def promised(value, stored, key=None):
    """What must hold of an answer. Where only the kind of a value is promised, that kind stands in its place."""
    if isinstance(value, dict):
        # A command that logs a run gives it a new id.
        new = {"run_id": "<text>"} if key is None and "run_id" in value else {}
        return {name: promised(item, stored, name) for name, item in value.items()} | new
    if isinstance(value, list) and key not in _FREE and (stored or key in _FIXED_LISTS or dict in map(type, value)):
        return [promised(item, stored, key) for item in value]
    return value if key in _FIXED | _FIXED_LISTS or (stored and key not in _FREE) else _kind(value)


def _kind(value):
    return {str: "<text>", int: "<number>", float: "<number>", bool: "<boolean>", list: "<list>"}.get(
        type(value), "<any>"
    )


def broken(promise, value, place=""):
    """Where `value` does not keep the promise. New keys break none, nor do new warnings or new rows of `diff`."""
    if place.endswith("/required") and value is False:
        return []
    if place.endswith("/warnings") and isinstance(promise, list) and isinstance(value, list):
        value = [each for each in value if each["cause"] in (old["cause"] for old in promise)]
    if place.endswith("/values") and isinstance(value, list):
        promise, value = ({row["name"]: row for row in rows} for rows in (promise, value))
    if isinstance(promise, dict) and isinstance(value, dict):
        lost = [f"{place}/{key} is gone" for key in promise if key not in value]
        return lost + [
            line for key in promise if key in value for line in broken(promise[key], value[key], f"{place}/{key}")
        ]
    if isinstance(promise, list) and isinstance(value, list) and len(promise) == len(value):
        return [line for at, item in enumerate(promise) for line in broken(item, value[at], f"{place}/{at}")]
    return [] if promise in (value, _kind(value), "<any>") else [f"{place} was {promise!r}, and is {value!r}"]


def parameters_of(command):
    """Read from `--help`: each option, and each argument by its place."""
    code, output, errors = logitproof(command, "--help")
    assert code == 0, errors
    described = {}
    for heading, section in re.findall(r"^(Arguments|Options):\n(.*?)(?=^\S|\Z)", output, re.M | re.S):
        for place, entry in enumerate(re.split(r"\n(?=  \S)", section)):
            usage, text = re.split(r"\s{2,}", entry.strip())[0].split(), " ".join(entry.split())
            default = re.search(r"\[default: ([^;\]]*)", text)
            facts = {"required": "required]" in text, "default": default[1] if default else "<any>"}
            if heading == "Arguments":
                described[f"argument {place}"] = facts
            else:
                takes_value = not usage[-1].startswith("-")
                described |= {word: facts | {"takes_value": takes_value} for word in usage if word.startswith("--")}
    return described


def composed(*overrides):
    code, output, errors = logitproof("run", *overrides, "--cfg", "job")
    assert code == 0, errors
    return yaml.safe_load(output)


def signature_of(name):
    """Of a function of `logitproof.api`, or a method such as `Model.trace`."""
    owner, _, method = name.partition(".")
    function = getattr(getattr(api, owner), method) if method else getattr(api, owner)
    return {
        each.name: {"required": each.default is each.empty, "default": repr(each.default)}
        | ({} if each.kind is each.KEYWORD_ONLY else {"place": place})
        for place, each in enumerate(inspect.signature(function).parameters.values())
    }
