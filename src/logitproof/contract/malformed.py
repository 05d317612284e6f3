"""Writes the corpus of malformed files, and requires each to be refused at its own stage."""

import re
import subprocess
import sys
from pathlib import Path

from logitproof.contract.claims import Claims
from logitproof.contract.malformed_cases import cases, control
from logitproof.formats.files import replacing, write_json
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.gguf_reader import read_gguf
from logitproof.model.model import NativeModel
from logitproof.progress import progress_bar
from logitproof.publish.inspection import inspect

_SECONDS = 3
_TRY_GGUF = "import gguf, sys; gguf.GGUFReader(sys.argv[1])"


def malformed_corpus(claims: Claims, model: NativeModel, folder: Path) -> None:
    valid = control(model)
    path = _write(folder / "control.gguf", valid.packed())
    claims.require(inspect(path).obstacle is None and gguf_reader_outcome(path) == "accepts", "the control is valid")
    index, corpus = [], list(cases(valid))
    with progress_bar("Trying malformed files", len(corpus)) as advance:
        for case in corpus:
            path = _write(folder / f"{case.name}.gguf", case.data)
            stage, error = refusal(path)
            message = str(error).removeprefix(f"{path}: ")
            right = (
                error and stage == case.stage and re.search(case.message, message) and error.offset <= len(case.data)
            )
            claims.require(right, f"{case.name} is refused by the {case.stage}, with its field and offset")
            index.append(
                {"file": path.name, "stage": case.stage, "message": message, "gguf": gguf_reader_outcome(path)}
            )
            advance(1)
    write_json(folder / "index.json", index)
    accepted = sum(entry["gguf"] == "accepts" for entry in index)
    claims.result.attachments["index"] = index
    claims.result.metrics |= {"files": len(index), "accepted_by_gguf": accepted}
    claims.result.summary.append(f"The gguf package's reader accepts {accepted} of these {len(index)} files.")


def refusal(path: Path) -> tuple[str | None, MalformedGGUF | None]:
    for stage, attempt in (("reader", read_gguf), ("model", inspect)):
        try:
            attempt(path)
        except MalformedGGUF as error:
            return stage, error
    return None, None


def gguf_reader_outcome(path: Path) -> str:
    """Tries the gguf package's reader in another process, as a huge count keeps it busy until memory runs out."""
    try:
        done = subprocess.run(
            [sys.executable, "-c", _TRY_GGUF, path], capture_output=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        return f"still running after {_SECONDS} s"
    return "raises " + done.stderr.strip().rpartition("\n")[2].partition(":")[0] if done.returncode else "accepts"


def _write(path: Path, data: bytes) -> Path:
    with replacing(path) as scratch:
        scratch.write_bytes(data)
    return path
