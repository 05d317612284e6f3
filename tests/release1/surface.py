"""Asks the same questions of release 1, to record its answers, and of today's code. It uses nothing private."""

import inspect
import io
import json
import re
import shlex
import sys
import tarfile
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path

import yaml

from logitproof import api
from tests.release1.models import write_model

HERE = Path(__file__).parent
_PROMPTS = "--prompts prompts.txt"
_PAIRS = "--positive positive.txt --negative negative.txt"
_STEER = "--vector vector.gguf --prompt 'the tide' --new-tokens 8"

READING = {
    "runs": "runs",
    "runs by check": "runs --check ablate --limit 1",
    "runs by model": "runs --model model.gguf --family llama --property untied_head",
    "runs by code": "runs --code 9960b9c",
    "diff of verdicts": "diff {verify} {withdrawn}",
    "diff of sweeps": "diff {ablate} result",
    "explain a run": "explain {ablate} --prompt 1 --position 3 --top 4",
    "explain a folder": "explain result --prompt 0 --position 2",
    "import": "import result",
    "invalidate": "invalidate {convert} --reason 'wrong file'",
    "invalidate a selection": "invalidate --check steer --dry-run",
    "replace": "invalidate {withdrawn} --replacement {verify}",
}
"""These answer from what release 1 stored, so every value must hold. A name in braces stands for a run's id."""

COMPUTING = {
    "inspect": "inspect model.gguf",
    "convert": "convert source --out new.gguf --type q8_0 --no-replay",
    "trace": f"trace model.gguf --out new.npz --backend torch {_PROMPTS} --index 1 --tap q --tap logits "
    "--max-tokens 40",
    "verify": f"verify model.gguf --source source {_PROMPTS} --max-tokens 40 --html new.html --no-replay",
    "verify a safetensors trace": "verify model.gguf --engine trace.safetensors",
    "verify an npz trace": "verify model.gguf --engine trace.npz",
    "verify a wrong file": f"verify wrong.gguf --source source --engine none {_PROMPTS} --no-replay",
    "verify a wrong engine": "verify wrong.gguf --engine trace.safetensors",
    "verify too little": f"verify model.gguf --source untokenized --engine none {_PROMPTS}",
    "ablate": f"ablate model.gguf --components head,blk.1.ffn {_PROMPTS} --ablation mean --device cpu --memory 8G "
    "--source source --max-tokens 40 --html new.html",
    "fleet": f"fleet . --no-stores --components ffn {_PROMPTS} --ablation zero --device cpu --memory 8G",
    "calibrate": f"calibrate model.gguf {_PAIRS} --out new.gguf --layer 1 --strength 2 --site ffn_out --hook ffn_out "
    "--mode add --method pca --source source --max-tokens 40 --new-tokens 4 --html new.html",
    "steer a file": f"steer model.gguf {_STEER} --alpha 3 --raw --source source",
    "steer a checkpoint": f"steer source {_STEER} --any-model",
    "init": "init project --model model.gguf --source source",
    "bad input": "inspect prompts.txt",
}

_FIXED = {"verdict", "blame", "cause", "layer", "tap", "engine", "file", "name", "kind", "index", "passed"}
_FIXED |= {"baseline", "steered", "runnable"}
_FREE = {"headline", "summary", "not_checked", "detail", "remedy", "time", "error"}


def recorded(name):
    return json.loads((HERE / f"{name}.json").read_bytes())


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


def unpack(folder):
    """Makes `folder` the workspace that release 1 left, with the files that it wrote there."""
    with tarfile.open(HERE / "workspace.tar.xz") as archive:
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
    if isinstance(value, list) and key not in _FREE and (stored or key == "findings" or dict in map(type, value)):
        return [promised(item, stored, key) for item in value]
    return value if key in _FIXED or (stored and key not in _FREE) else _kind(value)


def _kind(value):
    return {str: "<text>", int: "<number>", float: "<number>", bool: "<boolean>", list: "<list>"}.get(
        type(value), "<any>"
    )


def broken(promise, value, place=""):
    """Where `value` does not keep the promise. New keys break none, nor do new rows of `diff`."""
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
