"""Names the inputs, the code and the environment of a run by their content."""

import hashlib
import platform
import subprocess
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from shutil import which

from pydantic import BaseModel, ConfigDict

from logitproof.formats.files import sha256_file
from logitproof.locations import CHECKOUT, CONF, PACKAGE, PROMPTS
from logitproof.model.hub import Sha256
from logitproof.progress import progress_bar

# The packages whose arithmetic or parsing reaches a result.
_PACKAGES = (
    "gguf",
    "jinja2",
    "llama-cpp-python",
    "numpy",
    "safetensors",
    "tokenizers",
    "torch",
    "transformers",
)


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class FileIdentity(Record):
    name: str
    bytes: int
    sha256: Sha256


class CodeIdentity(Record):
    version: str
    sha256: Sha256
    """Of the source, the tolerance profiles and the built-in probes, committed or not."""
    git_commit: str | None


class Environment(Record):
    python: str
    system: str
    machine: str
    packages: dict[str, str | None]


def identify_files(paths: Iterable[Path]) -> list[FileIdentity]:
    sizes = {path: path.stat().st_size for path in paths}
    identities = []
    with progress_bar("Hashing files", sum(sizes.values())) as advance:
        for path, size in sizes.items():
            identities.append(FileIdentity(name=path.name, bytes=size, sha256=sha256_file(path)))
            advance(size)
    return identities


def identify_code() -> CodeIdentity:
    digest = hashlib.sha256()
    for root, pattern in ((PACKAGE, "**/*.py"), (CONF, "tolerance/*.yaml"), (PROMPTS, "*.jsonl")):
        for path in sorted(root.glob(pattern)):
            digest.update(f"{path.relative_to(root).as_posix()} {sha256_file(path)}\n".encode())
    return CodeIdentity(version=metadata.version("logitproof"), sha256=digest.hexdigest(), git_commit=_git_commit())


def identify_environment() -> Environment:
    return Environment(
        python=platform.python_version(),
        system=platform.system(),
        machine=platform.machine(),
        packages={
            name: next((found.version for found in metadata.distributions(name=name)), None) for name in _PACKAGES
        },
    )


def _git_commit() -> str | None:
    if CHECKOUT is None or not (CHECKOUT / ".git").exists() or not which("git"):
        return None
    answer = subprocess.run(
        ["git", "rev-parse", "--verify", "-q", "HEAD"], cwd=CHECKOUT, capture_output=True, text=True
    )
    return answer.stdout.strip() or None
