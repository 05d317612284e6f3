"""The `init` command: a DVC project for the user's own models, which it links to and never changes."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from string import Template

import platformdirs
import yaml

from logitproof.cli.outcome import Outcome, show
from logitproof.engines.llamacpp.process import llamacpp_installed
from logitproof.errors import InputError
from logitproof.evidence.identity import code_hash, code_paths
from logitproof.evidence.resolve import link_originals, read_profile, resolve_name
from logitproof.formats.conf import read_conf
from logitproof.formats.files import resolved
from logitproof.locations import CONF, PROJECT_TEMPLATE, WORKSPACE_MARKER, user_path
from logitproof.model.links import links_to, refresh_links, require_links
from logitproof.model.subject import Subject
from logitproof.results.result import CheckResult

_EXAMPLE = "smollm2-135m"
_OFFLINE = {"DVC_NO_ANALYTICS": "1", "CI": "1"}
# These are made by `init` or by the pipeline, so a folder that has one would lose it.
_WRITTEN = ("dvc.yaml", "params.yaml", "conf", "data/models", "figures")
_IGNORED = ("/cache/", "/data/models/", "/dvc_plots/", "/mlflow.db", "/mlruns/", "/results/")


def init_project(name: str, models: Sequence[str], source: str | None, as_json: bool) -> int:
    folder = resolved(user_path(name))
    if taken := [each for each in _WRITTEN if (folder / each).exists()]:
        raise InputError(f"{folder} already has {taken[0]}; choose a new folder")
    if not shutil.which("git"):
        raise InputError("DVC needs git, which is not installed")
    shipped = [path.stem for path in (CONF / "model").glob("*.yaml")]
    pinned = [each for each in models or [_EXAMPLE] if each in shipped and "hub" in read_conf("model", each)]
    own = [resolve_name(each) for each in models if each not in pinned]
    original = resolve_name(source) if source else None
    if original and (original.model.gguf or not any(subject.model.gguf for subject in own)):
        raise InputError("--source is the checkpoint of the GGUF files given with --model")
    for subject in (*own, *filter(None, [original])):
        if folder.is_relative_to(subject.model.path.resolve()):
            raise InputError(f"{folder} is inside the model {subject.model.path}; choose a folder apart from it")

    folder.mkdir(parents=True, exist_ok=True)
    if own:
        require_links(folder)
    _start_dvc(folder)
    names: dict[str, list[str]] = {"models": [*pinned], "fetched": pinned, "files": [], "swept": [*pinned]}
    names["linked"] = []
    measured = [name for name in pinned if llamacpp_installed()]
    for subject in own:
        profile = _free_name(subject.name, [*shipped, *names["swept"]])
        _link(folder, profile, subject, original)
        for group in ("files" if subject.model.gguf else "models", "linked", "swept"):
            names[group].append(profile)
        if llamacpp_installed() and not subject.model.gguf and "logits" in subject.model.graph:
            measured.append(profile)
    names["measured"] = measured
    values = {key: json.dumps(value) for key, value in names.items()}
    template = Template((PROJECT_TEMPLATE / "params.yaml").read_text(encoding="utf-8"))
    (folder / "params.yaml").write_text(
        template.substitute(values, engine="llamacpp" if llamacpp_installed() else "torch"), encoding="utf-8"
    )
    shutil.copyfile(PROJECT_TEMPLATE / "dvc.yaml", folder / "dvc.yaml")
    shutil.copytree(PROJECT_TEMPLATE / "plots", folder / ".dvc" / "plots", dirs_exist_ok=True)
    (folder / WORKSPACE_MARKER).touch()
    with (folder / ".gitignore").open("a", encoding="utf-8") as ignored:
        print("", *_IGNORED, sep="\n", file=ignored)
    summary = [
        f"It runs {', '.join(names['swept'])}. See params.yaml, then run `dvc repro` in that folder.",
        "Commit the folder with git after that, and DVC can compare later results with those.",
    ]
    return show(Outcome(CheckResult(f"made a project in {folder}", summary=summary, details=names)), as_json)


def write_code_hashes(folder: Path) -> int:
    """Writes each package's code hash to a file that stages can depend on, since DVC cannot see installed code."""
    folder.mkdir(parents=True, exist_ok=True)
    for package in ("verify", "publish", "ablation", "steering", "contract"):
        (folder / package).write_text(code_hash(code_paths(package)) + "\n", encoding="utf-8", newline="")
    return 0


def link_profile(name: str) -> int:
    if not (profile := read_profile(name)).links:
        raise InputError(f"conf/model/{name}.yaml has no `links`; add them, or take it out of `linked` in params.yaml")
    link_originals(profile)
    return 0


def _start_dvc(folder: Path) -> None:
    dvc = [sys.executable, "-m", "dvc"]
    commands = [] if (folder / ".git").exists() else [["git", "init", "--quiet"]]
    if not (folder / ".dvc").exists():
        settings = ([*dvc, "config", key, "false"] for key in ("core.analytics", "core.check_update"))
        commands += [[*dvc, "init", "--quiet"], *settings]
        if re.search("[{}]", str(folder)):
            # DVC uses its cache's path as a format string.
            commands += [[*dvc, "cache", "dir", "--local", str(platformdirs.user_data_path("logitproof") / "dvc")]]
    for command in commands:
        # Until the project's own config says so, DVC would report its use and look for updates.
        done = subprocess.run(command, cwd=folder, capture_output=True, env=os.environ | _OFFLINE)
        if done.returncode:
            raise InputError(f"{folder}: {command[-2]} {command[-1]} failed: {os.fsdecode(done.stderr).strip()}")


def _free_name(name: str, taken: Sequence[str]) -> str:
    """Returns an unused name that is safe in a stage's name, a shell command and a Hydra override."""
    name = re.sub(r"[^a-z0-9_.]+", "-", name.lower().removesuffix(".gguf")).strip("-._")
    if not re.match(r"[a-z]", name) or name in ("true", "false", "null", "inf", "nan"):
        name = f"model-{name}".rstrip("-")
    return next(each for each in (name, *(f"{name}-{n}" for n in range(2, len(taken) + 3))) if each not in taken)


def _link(folder: Path, name: str, subject: Subject, source: Subject | None) -> None:
    """Writes a profile that names the user's files, and links them."""
    home, originals = Path("data", "models", name, "source"), [subject.model.path.absolute()]
    profile = {"name": name, "type": "f32"}
    if subject.model.gguf:
        profile["path"] = (home / min(links_to(originals[0], name))).as_posix()
        if source:
            originals.append(source.model.path.absolute())
            profile["source"] = home.as_posix()
    refresh_links(folder / home, originals, name)
    (folder / "conf" / "model").mkdir(parents=True, exist_ok=True)
    text = yaml.safe_dump(profile | {"links": [str(path) for path in originals]}, sort_keys=False)
    (folder / "conf" / "model" / f"{name}.yaml").write_text(text, encoding="utf-8")
