"""Finds GGUF files in folders, and in the stores of Ollama, LM Studio, llama.cpp and Hugging Face."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from logitproof.errors import InputError
from logitproof.formats.files import read_json_object
from logitproof.formats.scratch import SCRATCH_PREFIX
from logitproof.formats.validation import validated
from logitproof.locations import user_path

_SHARD = re.compile(r"(.*)-(\d{5})(-of-\d{5}\.gguf)")
_UNFINISHED = ".downloadInProgress"
_PROJECTOR = "projector: it encodes images or sound, and is no language model"
UNREADABLE = "unreadable"
_OLLAMA_HOST, _OLLAMA_LAYER = "registry.ollama.ai/", "application/vnd.ollama.image."


@dataclass(frozen=True)
class Found:
    name: str
    path: Path
    problem: str | None = None
    """Why it cannot be run, where its store already tells."""


class _Layer(BaseModel):
    media_type: str = Field(alias="mediaType")
    digest: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")


class _Manifest(BaseModel):
    layers: list[_Layer] | None


def ollama_stores() -> list[Path]:
    if named := os.environ.get("OLLAMA_MODELS"):
        return [user_path(named)]
    return [Path.home() / ".ollama" / "models", Path("/usr/share/ollama/.ollama/models")]


def known_stores() -> list[Path]:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    hub = os.environ.get("HF_HUB_CACHE") or f"{os.environ.get('HF_HOME') or f'{cache}/huggingface'}/hub"
    llama = (
        [named] if (named := os.environ.get("LLAMA_CACHE")) else [f"{cache}/llama.cpp", "~/Library/Caches/llama.cpp"]
    )
    others = map(user_path, ("~/.lmstudio/models", "~/.cache/lm-studio/models", *llama, hub))
    return [store for store in (*ollama_stores(), *others) if os.path.isdir(store)]  # noqa: PTH112


def ollama_model(name: str) -> Path | None:
    """As for Ollama, a name without a tag means `latest`, and case does not matter."""
    wanted = (name if ":" in name.rpartition("/")[2] else f"{name}:latest").lower()
    wanted = wanted.removeprefix(_OLLAMA_HOST).removeprefix("library/")
    found = next((each for store in ollama_stores() for each in _in_ollama(store) if each.name.lower() == wanted), None)
    if found and found.problem:
        raise InputError(f"Ollama's {found.name} cannot be run. {found.problem}")
    return found.path if found else None


def find_models(roots: Sequence[Path]) -> list[Found]:
    return list({(each.path.absolute(), each.name): each for root in roots for each in _in_folder(root)}.values())


def _in_folder(root: Path) -> Iterator[Found]:
    if not root.is_dir():
        yield Found(root.name, root)
        return
    refusals: list[OSError] = []
    visited = set()
    for folder, folders, names in os.walk(root, onerror=refusals.append, followlinks=True):
        here, inside = Path(folder), set(folders)
        if here.resolve() in visited:
            folders.clear()
            continue
        visited.add(here.resolve())
        if inside >= {"manifests", "blobs"}:
            yield from _in_ollama(here)
        # These stores keep their files under hashes, and their names elsewhere.
        unnamed = {"manifests", "blobs"} if "blobs" in inside and inside & {"manifests", "snapshots"} else set()
        folders[:] = sorted(x for x in inside - unnamed - {".git", ".dvc"} if not x.startswith(SCRATCH_PREFIX))
        for name in sorted(names):
            shard = _SHARD.fullmatch(name)
            follows = shard and shard[2] != "00001" and f"{shard[1]}-00001{shard[3]}" in names
            if not (follows or name.endswith(_UNFINISHED)) and _is_gguf(here / name):
                yield Found(_name((here / name).relative_to(root)), here / name)
    for each in refusals:
        path = Path(each.filename)
        yield Found(
            _name(path.relative_to(root.parent if path == root else root)), path, f"{UNREADABLE}: {each.strerror}"
        )


def _name(relative: Path) -> str:
    in_hub = re.fullmatch(r"(?:.*/)?models--(.+?)/snapshots/[^/]+/(.+)", relative.as_posix())
    return f"{in_hub[1].replace('--', '/', 1)}/{in_hub[2]}" if in_hub else relative.as_posix()


def _is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return True
    try:
        # Opening a pipe would wait for ever.
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False


def _in_ollama(store: Path) -> Iterator[Found]:
    for path in sorted(Path(folder, name) for folder, _, names in os.walk(store / "manifests") for name in names):
        place = path.relative_to(store / "manifests")
        if path.name.startswith("."):
            continue
        name = f"{place.parent.as_posix().removeprefix(_OLLAMA_HOST).removeprefix('library/')}:{path.name}"
        try:
            layers = validated(_Manifest, read_json_object(path), path).layers or []
        except (InputError, OSError) as error:
            yield Found(name, path, f"{UNREADABLE}: {error}")
            continue
        blobs = {each.media_type.removeprefix(_OLLAMA_LAYER): each.digest.replace(":", "-") for each in layers}
        if "model" not in blobs:
            yield Found(name, path, "unsupported: its manifest lists no GGUF model")
        elif "adapter" in blobs:
            yield Found(name, path, "adapter: Ollama applies one to the base model, so no file holds this model")
        else:
            yield Found(name, store / "blobs" / blobs["model"])
        if "projector" in blobs:
            yield Found(f"{name} (projector)", store / "blobs" / blobs["projector"], _PROJECTOR)


def side_file_problem(metadata: dict[str, object]) -> str | None:
    if metadata.get("general.type") == "adapter" or "adapter.type" in metadata:
        return "adapter: merge it into its base model first"
    if metadata.get("general.type") in ("mmproj", "projector") or metadata["general.architecture"] == "clip":
        return _PROJECTOR
    return None
