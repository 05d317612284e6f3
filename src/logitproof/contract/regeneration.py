"""The bundle made again: in other processes, and in a clean room."""

import os
import subprocess
import sys
from pathlib import Path

from logitproof.contract.bundle import BUNDLE_FILE, read_bundle, write_bundle
from logitproof.contract.claims import Claims
from logitproof.errors import LogitproofError
from logitproof.formats.files import sha256_file
from logitproof.locations import CHECKOUT
from logitproof.model.subject import Subject
from logitproof.progress import progress_bar

_COMMAND = ("-m", "logitproof.contract.bundle")


def deterministic_regeneration(claims: Claims, subject: Subject, scratch: Path) -> None:
    for number in ("1", "2"):
        # Neither the order of sets nor the number of threads may reach the bytes.
        _run(scratch, sys.executable, *_COMMAND, number, PYTHONHASHSEED=number, OPENBLAS_NUM_THREADS=number)
    _require_same(claims, scratch / "1", scratch / "2")


def independent_reproduction(claims: Claims, subject: Subject, scratch: Path) -> None:
    """Makes the bundle again in a clean room: with the same code and machine, but in a new environment."""
    if CHECKOUT is None:
        claims.result.not_checked.append("The clean-room rerun, which builds the wheel and so needs a checkout.")
        return
    python = scratch / "room" / "bin" / "python"
    with progress_bar("Installing into a clean room", None):
        _run(scratch, sys.executable, "-m", "venv", "room")
        _run(scratch, python, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", CHECKOUT)
        (wheel,) = (scratch / "dist").glob("*.whl")
        install(python, wheel, CHECKOUT / "constraints.txt")
    where = _run(scratch, python, "-I", "-c", "from logitproof.locations import CONF; print(CONF)").strip()
    claims.require(Path(where).is_relative_to((scratch / "room").resolve()), "the clean room uses its own copy")
    _run(scratch, python, "-I", *_COMMAND, "there")
    write_bundle(scratch / "here")
    _require_same(claims, scratch / "here", scratch / "there")
    claims.result.summary.append("This is a clean-room rerun on the same machine, not a reproduction by someone else.")
    claims.result.attachments["clean_room"] = {
        "wheel_sha256": sha256_file(wheel),
        "constraints_sha256": sha256_file(CHECKOUT / "constraints.txt"),
        "command": " ".join(("python", *_COMMAND, "FOLDER")),
    }


def install(python: Path, wheel: Path, constraints: Path) -> None:
    _run(wheel.parent, python, "-m", "pip", "install", "--no-compile", "--constraint", constraints, wheel)


def _require_same(claims: Claims, first: Path, second: Path) -> None:
    bundle = read_bundle(first)
    for name in (*(file.name for file in bundle.files), BUNDLE_FILE):
        same = (second / name).is_file() and sha256_file(first / name) == sha256_file(second / name)
        claims.require(same, f"{name} has the same hash in both")
    claims.result.attachments["bundle"] = bundle.model_dump()


def _run(folder: Path, *command: str | Path, **environment: str) -> str:
    inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=inherited | environment, capture_output=True, errors="replace")
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise LogitproofError(f"`python {' '.join(map(str, command[1:4]))}` failed: {reason}")
    return done.stdout
