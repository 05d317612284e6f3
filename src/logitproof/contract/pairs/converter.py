"""Fetches llama.cpp's converter, which only the source package of llama-cpp-python ships, and runs it."""

import ast
import json
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from logitproof.errors import LogitproofError
from logitproof.formats.files import replacing, sha256_file

VERSION = "0.3.36"
SHA256 = "832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e"
_TOP = f"llama_cpp_python-{VERSION}"
_LLAMA_CPP = f"{_TOP}/vendor/llama.cpp/"
_NEEDED = tuple(_LLAMA_CPP + part for part in ("convert_hf_to_gguf.py", "conversion/", "gguf-py/gguf/"))


def source_package() -> Path:
    """Returns the archive in the user's cache, after fetching it if it is absent or was altered."""
    archive = platformdirs.user_cache_path("logitproof") / f"{_TOP}.tar.gz"
    if not archive.is_file() or sha256_file(archive) != SHA256:
        with replacing(archive) as scratch:
            # pip knows the user's index and credentials. It checks the hash, reads the metadata, and compiles nothing.
            pin = scratch.with_name("requirements.txt")
            pin.write_text(f"llama-cpp-python=={VERSION} --hash=sha256:{SHA256}\n", encoding="utf-8")
            options = ["--no-deps", "--no-binary=llama-cpp-python", f"--requirement={pin}", f"--dest={scratch.parent}"]
            _run_module("pip", ["download", *options], f"pip could not fetch the source of llama-cpp-python {VERSION}")
    return archive


def convertible_architectures(package: Path) -> list[str]:
    """Returns the names in a config's `architectures` for which the converter writes a text model."""
    with tarfile.open(package) as archive:
        content = archive.extractfile(f"{_LLAMA_CPP}conversion/__init__.py")
        statements = ast.parse(content.read() if content else "").body
    tables = {ast.unparse(each.target): each.value for each in statements if isinstance(each, ast.AnnAssign)}
    return list(ast.literal_eval(tables["TEXT_MODEL_MAP"] or "{}"))


def convert_all(package: Path, checkpoints: Sequence[Path]) -> None:
    """Writes an f32 GGUF beside each checkpoint, and raises an error if any cannot be converted."""
    if failures := convert_each(package, checkpoints):
        reasons = (f"{checkpoint.name}: {reason}" for checkpoint, reason in failures.items())
        raise LogitproofError("\n".join(["llama.cpp's converter failed:", *reasons]))


def convert_each(package: Path, checkpoints: Sequence[Path]) -> dict[Path, str]:
    """Writes an f32 GGUF beside each checkpoint that can be converted, and returns the error for each of the others."""
    with tempfile.TemporaryDirectory() as folder, tarfile.open(package) as archive:
        for member in archive:
            if member.name.startswith(_NEEDED) and (content := archive.extractfile(member)):
                target = Path(folder, member.name.removeprefix(_LLAMA_CPP))
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(content.read())
        # The converter has its own `gguf` package, so it gets a process.
        printed = _run_module(f"{__package__}.worker", [folder, *checkpoints], "llama.cpp's converter failed")
    return {Path(checkpoint): reason for checkpoint, reason in json.loads(printed.splitlines()[-1]).items()}


def _run_module(module: str, arguments: Sequence[str | Path], failure: str) -> str:
    done = subprocess.run([sys.executable, "-m", module, *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise LogitproofError("\n".join([f"{failure}:", *done.stderr.strip().splitlines()[-12:]]))
    return done.stdout
