"""Opens a model and its source as the subject of a check."""

from pathlib import Path
from typing import Literal

from logitproof.errors import NoReferenceError
from logitproof.formats.adapter_config import is_adapter
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.gguf_reader import read_gguf
from logitproof.model.generic_family import open_config, open_generic, without_extent
from logitproof.model.hub import Origin
from logitproof.model.model import ModelFiles, NativeModel, is_adapter_file, open_model
from logitproof.model.profile import ModelSettings
from logitproof.model.subject import GenericSubject, Subject

Admits = Literal["native", "generic", "malformed", "any_as_generic"]
"""Says which models a check takes. Each kind includes those before it. A malformed file contradicts itself.

The last kind also opens a native family as if it had no built-in steps.
"""


def open_subject(
    name: str,
    path: Path,
    source: Path | None,
    admits: Admits,
    origin: Origin | None = None,
    profile: ModelSettings | None = None,
) -> Subject | GenericSubject:
    is_judged = admits in ("malformed", "any_as_generic") and path.is_file()
    if is_judged and source and is_adapter(source) and is_adapter_file(file := read_gguf(path)):
        unmerged = NoReferenceError(f"{path}: this is an adapter, not a model")
        return GenericSubject(name, without_extent(file), _open(source, admits)[0], origin, unmerged)
    model, obstacle = _open(path, admits)
    if source and admits == "generic" and source.is_dir() and not any(source.glob("*.safetensors")):
        return GenericSubject(
            name, model, open_config(source), origin, NoReferenceError(f"{source}: it has no weights")
        )
    original, source_obstacle = _open(source, admits) if source else (None, None)
    if isinstance(source_obstacle, MalformedGGUF):
        raise source_obstacle
    if obstacle := obstacle or source_obstacle:
        return GenericSubject(name, model, original, origin, obstacle)
    assert isinstance(model, NativeModel)
    assert original is None or isinstance(original, NativeModel)
    return Subject(name, model, original, origin, profile)


def _open(path: Path, admits: Admits) -> tuple[ModelFiles, NoReferenceError | MalformedGGUF | None]:
    """Returns the model, and the reason why it has no native reference if it has none."""
    try:
        try:
            if admits == "any_as_generic" and path.exists():
                raise NoReferenceError(f"{path}: the built-in steps were turned off")
            return open_model(path), None
        except NoReferenceError as error:
            if admits == "native":
                raise
            return open_generic(path), error
    except MalformedGGUF as error:
        if admits in ("native", "generic"):
            raise
        # A file that cannot even be parsed raises its error again here.
        return without_extent(read_gguf(path)), error
