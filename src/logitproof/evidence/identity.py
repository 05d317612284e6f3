"""Names the inputs, the code and the environment of a run by their content."""

import json
import os
import platform
import re
import subprocess
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from shutil import which
from typing import Any

from pydantic import NonNegativeInt

from logitproof import __version__
from logitproof.engines.llamacpp.process import library_files
from logitproof.formats.files import sha256_file, sha256_text
from logitproof.formats.hashes import content_hash
from logitproof.formats.tensor_records import TensorRecord, tensor_records
from logitproof.formats.validation import Closed, Sha256, Text
from logitproof.locations import CHECKOUT, CONF, PACKAGE, PROMPTS
from logitproof.model.checkpoint import CHECKPOINT_SIDE_FILES, name_within, readable_files
from logitproof.model.model import ModelFiles
from logitproof.progress import progress_bar
from logitproof.report.printable import printable

UPPER_LAYERS = (
    *("cli", "api", "contract", "evidence", "report"),
    *("steering", "ablation | conformance | publish", "verify"),
)
"""These top the import order, down to the lowest package with a check. Every check may import all other code."""
_COMPUTING_LIBRARIES = "gguf jinja2 llama_cpp_python numpy safetensors sentencepiece tokenizers torch transformers"
_CODE_SUFFIXES = (".py", ".cpp", ".jinja", ".yaml", ".jsonl", ".txt")


class FileIdentity(Closed):
    name: str
    bytes: NonNegativeInt
    sha256: Sha256
    tensors: list[TensorRecord] | None = None
    """Tensors are listed only for the files that a run makes."""


class CodeIdentity(Closed):
    version: Text
    sha256: Sha256
    """This hashes the files under `code_paths(package)`, committed or not."""
    git_commit: str | None
    package: str | None = None
    report_sha256: Sha256 | None = None
    """This hashes the code that drew the run's pages and pictures, on which no result depends."""


class Environment(Closed):
    python: Text
    system: Text
    machine: Text
    packages: dict[str, str]
    sha256: Sha256
    """This hashes the fields above, as JSON with sorted keys."""


def identify_files(paths: Iterable[Path], with_tensors: bool = False) -> list[FileIdentity]:
    sizes = {path: path.stat().st_size for path in paths}
    identities = []
    with progress_bar("Hashing files", sum(sizes.values())) as advance:
        for path, size in sizes.items():
            tensors = tensor_records(path) if with_tensors else None
            identities.append(
                FileIdentity(name=printable(path.name), bytes=size, sha256=content_hash(path), tensors=tensors)
            )
            advance(size)
    return identities


def content_of(files: Sequence[FileIdentity]) -> str:
    """Returns one hash for some files. A name counts only for those of a checkpoint that are found by name."""
    if len(files) == 1:
        return files[0].sha256
    named = [each.name if each.name in CHECKPOINT_SIDE_FILES or each.name.endswith(".jinja") else "" for each in files]
    return sha256_text("".join(f"{name} {each.sha256}\n" for name, each in zip(named, files, strict=True)))


def identify_layout(model: ModelFiles) -> dict[str, str | None]:
    """Maps the path of each of a checkpoint's files to its hash, or to None if the run's inputs have that."""
    if model.gguf:
        return {}
    hashes = {path: content_hash(path) for path in readable_files(model.path) - set(model.files)}
    return {name_within(model.path, path): hashes.get(path) for path in (*model.files, *hashes)}


def identify_libraries() -> dict[str, list[str]]:
    """Identifies the libraries that compute by their content, because two builds of one version may differ."""
    builds = {name: _installed_build(name) for name in _COMPUTING_LIBRARIES.split()}
    switches = [f"{name}={value}" for name, value in os.environ.items() if re.match(r"GGML_(?!BACKEND_PATH)", name)]
    files = {f"{path.name} {content_hash(path)}" for path in library_files()}
    return builds | {"llama.cpp": sorted([*files, *switches])}


def _installed_build(name: str) -> list[str]:
    """Returns a package's version and a hash of its installed files, less those that differ with each install."""
    if (found := next(iter(metadata.distributions(name=name)), None)) is None:
        return []
    lines = (found.read_text("RECORD") or "").splitlines()
    files = (line for line in lines if ",sha256=" in line and not line.startswith("..") and ".dist-info/" not in line)
    return [found.version, sha256_text(" ".join(sorted(files)))]


def identify_shipped_settings() -> str:
    """Hashes what the contract reads besides the code."""
    packaging = [CHECKOUT / "constraints.txt", CHECKOUT / "pyproject.toml"] if CHECKOUT else []
    return sha256_text(" ".join(map(sha256_file, [*sorted(CONF.rglob("*.yaml")), *packaging])))


@cache
def identify_processor() -> str:
    """Names the processor and its instruction sets, which choose the kernels and so the rounding."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = [line.partition(":") for line in cpuinfo.read_text("utf-8").splitlines()] if cpuinfo.exists() else []
    facts = {key.strip(): value.split() for key, _, value in lines}
    vector_units = [
        flag for flag in facts.get("flags", []) + facts.get("Features", []) if re.match(r"avx|amx|sve", flag)
    ]
    return " ".join([*(facts.get("model name") or [platform.machine(), platform.processor()]), *vector_units])


def code_paths(package: str | None) -> list[Path]:
    """Lists the code that can decide the result of a check in `package`: its own, and all that it may import."""
    barred: set[str] = set()
    for layer in UPPER_LAYERS if package else ():
        barred |= (names := set(layer.split(" | "))) - {package}
        if package in names:
            break
    parts = [*PACKAGE.glob("*.py"), *(path.parent for path in PACKAGE.glob("*/__init__.py"))]
    # Of `evidence`, only the module that opens the model has a say in what a check computes.
    opener = [PACKAGE / "evidence" / "resolve.py"] if "evidence" in barred else []
    return [*sorted(path for path in parts if path.name not in barred), *opener, CONF / "tolerance", PROMPTS]


def identify_code(package: str | None = None) -> CodeIdentity:
    return CodeIdentity(
        version=__version__,
        sha256=code_hash(code_paths(package)),
        git_commit=_git_commit(),
        package=package,
        report_sha256=code_hash([PACKAGE / "report"]),
    )


def code_hash(roots: Iterable[Path]) -> str:
    files = [(root, path) for root in roots for path in (root, *sorted(root.rglob("[!.]*")))]
    code = [(path.relative_to(root.parent), path) for root, path in files if path.suffix in _CODE_SUFFIXES]
    return sha256_text("".join(f"{name.as_posix()} {sha256_file(path)}\n" for name, path in code))


@cache
def identify_environment() -> Environment:
    # The first on the path is the one that is imported, so it must come last here.
    installed = [found.metadata for found in metadata.distributions()][::-1]
    facts: dict[str, Any] = {
        "python": platform.python_version(),
        "system": platform.system(),
        "machine": platform.machine(),
        "packages": dict(
            sorted({each["Name"].lower(): each["Version"] for each in installed if "Name" in each}.items())
        ),
    }
    return Environment(**facts, sha256=sha256_text(json.dumps(facts, sort_keys=True)))


def _git_commit() -> str | None:
    if CHECKOUT is None or not (CHECKOUT / ".git").exists() or not which("git"):
        return None
    answer = subprocess.run(
        ["git", "rev-parse", "--verify", "-q", "HEAD"], cwd=CHECKOUT, capture_output=True, encoding="utf-8"
    )
    return answer.stdout.strip() or None
