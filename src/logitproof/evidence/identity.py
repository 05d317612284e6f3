"""Names the inputs, the code and the environment of a run by their content."""

import hashlib
import json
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
from logitproof.formats.files import sha256_file, sha256_text
from logitproof.formats.hashes import content_hash
from logitproof.formats.tensor_records import TensorRecord, tensor_records
from logitproof.formats.validation import Closed, Sha256, Text
from logitproof.locations import CHECKOUT, CONF, PACKAGE, PROMPTS
from logitproof.model.checkpoint import CHECKPOINT_SIDE_FILES
from logitproof.progress import progress_bar
from logitproof.report.printable import printable


class FileIdentity(Closed):
    name: str
    bytes: NonNegativeInt
    sha256: Sha256
    tensors: list[TensorRecord] | None = None
    """Listed for the files that a run makes."""


class CodeIdentity(Closed):
    version: Text
    sha256: Sha256
    """Of the source, the tolerance profiles and the built-in probes, committed or not."""
    git_commit: str | None


class Environment(Closed):
    python: Text
    system: Text
    machine: Text
    packages: dict[str, str]
    sha256: Sha256
    """Of the fields above, as JSON with sorted keys."""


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
    """One file's hash, or one of them all. Only the files of a checkpoint that are found by name keep theirs."""
    if len(files) == 1:
        return files[0].sha256
    named = [each.name * (each.name in CHECKPOINT_SIDE_FILES or each.name.endswith(".jinja")) for each in files]
    return sha256_text("".join(f"{name} {each.sha256}\n" for name, each in zip(named, files, strict=True)))


def identify_shipped_settings() -> str:
    """Of what the contract reads besides the code."""
    packaging = [CHECKOUT / "constraints.txt", CHECKOUT / "pyproject.toml"] if CHECKOUT else []
    return sha256_text(" ".join(map(sha256_file, [*sorted(CONF.rglob("*.yaml")), *packaging])))


@cache
def identify_processor() -> str:
    """With its instruction sets, which choose the kernels and so the rounding."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = [line.partition(":") for line in cpuinfo.read_text().splitlines()] if cpuinfo.exists() else []
    facts = {key.strip(): value.split() for key, _, value in lines}
    vector_units = [
        flag for flag in facts.get("flags", []) + facts.get("Features", []) if re.match(r"avx|amx|sve", flag)
    ]
    return " ".join([*facts.get("model name", [platform.machine()]), *vector_units])


def identify_code() -> CodeIdentity:
    digest = hashlib.sha256()
    for root, pattern in (
        (PACKAGE, "**/*.py"),
        (PACKAGE, "**/*.jinja"),
        (CONF, "tolerance/*.yaml"),
        (PROMPTS, "*.*"),
    ):
        for path in sorted(root.glob(pattern)):
            digest.update(f"{path.relative_to(root).as_posix()} {sha256_file(path)}\n".encode())
    return CodeIdentity(version=__version__, sha256=digest.hexdigest(), git_commit=_git_commit())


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
        ["git", "rev-parse", "--verify", "-q", "HEAD"], cwd=CHECKOUT, capture_output=True, text=True
    )
    return answer.stdout.strip() or None
