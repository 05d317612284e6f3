"""The model that a check is about, with its source."""

from dataclasses import dataclass

from logitproof.errors import NoReferenceError, VariantError
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.model.hub import Origin
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.model.profile import ModelSettings


@dataclass(frozen=True)
class Subject:
    name: str
    model: NativeModel
    source: NativeModel | None
    origin: Origin | None
    """Where the source came from. Without a source, it is where the model came from."""
    profile: ModelSettings | None


@dataclass(frozen=True)
class GenericSubject:
    """A subject that the native reference cannot run. Some checks take it, and have transformers run it."""

    name: str
    model: ModelFiles
    source: ModelFiles | None
    origin: Origin | None
    obstacle: NoReferenceError | MalformedGGUF
    """Why it has no native reference. A MalformedGGUF says that the model's file contradicts itself."""
    profile: None = None

    @property
    def reason(self) -> str:
        """Returns the obstacle's message, with file names in place of whole paths."""
        text = str(self.obstacle)
        for each in filter(None, (self.model, self.source)):
            text = text.replace(str(each.path), each.path.name, 1) if text.startswith(str(each.path)) else text
        return text

    @property
    def is_variant(self) -> bool:
        return isinstance(self.obstacle, VariantError)
