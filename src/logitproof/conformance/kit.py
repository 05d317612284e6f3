"""A kit's folder, and the index that says what it holds."""

from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from logitproof.conformance.settings import CHECKPOINT, TYPES
from logitproof.errors import InputError, suggestion
from logitproof.formats.files import read_json_object, sha256_file, sha256_text
from logitproof.formats.validation import Closed, Sha256, validated

INDEX_FILE, PROMPTS_FILE = "kit.json", "prompts.jsonl"
_MAX_INDEX_BYTES = 2**20
_AGAIN = "write a new kit with `logitproof kit`"


class KitModel(Closed):
    name: Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9.-]*$")]
    model_type: str
    architecture: str
    shows: str
    """This says which faults the model was made to show."""
    sha256: Sha256
    """This hashes its files in every form, and its prompts."""


class KitIndex(Closed):
    format_version: Literal[1] = 1
    models: Annotated[list[KitModel], Field(min_length=1)]


def path_of(folder: Path, name: str, type_name: str) -> Path:
    return folder / (name if type_name == CHECKPOINT else f"{name}-{type_name}.gguf")


def tokens_of(folder: Path, name: str) -> Path:
    return folder / f"{name}.tokens.json"


def beside(path: Path) -> tuple[Path | None, Path, Path] | None:
    """Returns the source, the tokens and the prompts of a kit's model, or None if the path is no such model."""
    folder, name = path.parent, path.name if path.is_dir() else path.name.rpartition("-")[0]
    if not ((folder / INDEX_FILE).is_file() and tokens_of(folder, name).is_file()):
        return None
    return None if path.is_dir() else folder / name, tokens_of(folder, name), folder / PROMPTS_FILE


def files_of(folder: Path, name: str) -> list[Path]:
    """Lists all that is run of one model. Hidden files are left out, since file managers leave them about."""
    checkpoint, *files = (path_of(folder, name, each) for each in TYPES)
    return [*files, *sorted(checkpoint.glob("[!.]*")), tokens_of(folder, name), folder / PROMPTS_FILE]


def hash_of(folder: Path, name: str) -> str:
    return sha256_text("".join(f"{x.name} {sha256_file(x)}\n" for x in files_of(folder, name) if x.is_file()))


def read_index(folder: Path) -> KitIndex:
    if not (path := folder / INDEX_FILE).is_file():
        raise InputError(f"{folder} is no kit, because it has no {INDEX_FILE}; {_AGAIN}")
    return validated(KitIndex, read_json_object(path, _MAX_INDEX_BYTES), path)


def require_unchanged(folder: Path, models: Iterable[KitModel]) -> None:
    """An engine must not be blamed for a file that was damaged."""
    for model in models:
        if hash_of(folder, model.name) != model.sha256:
            raise InputError(f"{folder}: a file of {model.name} was changed, added or removed; {_AGAIN}")


def chosen_names(names: Collection[str], wanted: Sequence[str], unwanted: Sequence[str] = ()) -> list[str]:
    """Returns the names that match a wanted pattern, if any is given, and no unwanted one."""

    def matching(patterns: Sequence[str]) -> set[str]:
        found = set[str]()
        for pattern in (part.strip() for each in patterns for part in each.split(",")):
            if not (matches := {name for name in names if fnmatchcase(name, pattern.lower())}):
                raise InputError(f"the kit has no model {pattern!r}; {suggestion(pattern, names)}")
            found |= matches
        return found

    if not (chosen := (matching(wanted) or set(names)) - matching(unwanted)):
        raise InputError("--skip leaves no model to run")
    return [name for name in names if name in chosen]
