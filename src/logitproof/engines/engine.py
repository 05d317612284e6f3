"""An engine states here what it can do. `verify` goes by these statements, and never by an engine's class."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from logitproof.engines.any_family.values import ShownValues
from logitproof.engines.feeds import Feed
from logitproof.engines.rounding import Rounding
from logitproof.engines.servers.adapter import ServedSizes, Server
from logitproof.formats.stored import Array
from logitproof.formats.traces import Declarations
from logitproof.model.model import ModelFiles

NEEDS_TARGET_MODEL = "requires ctx_other"
"""llama.cpp says this of a draft model that it has loaded, and that runs only beside the model it drafts for."""


@dataclass(frozen=True)
class Trial:
    """The outcome of having an engine load a file and decode one token."""

    build: str
    """Names the llama.cpp that was asked."""
    is_pinned: bool
    refusal: str | None = None
    """Says why it did not run the file."""

    @property
    def lacks_architecture(self) -> bool:
        return "unknown model architecture" in (self.refusal or "")


class Engine:
    """Runs a model. Each default below describes an engine that lacks that ability."""

    name: ClassVar[str]
    model: ModelFiles
    rounding = Rounding()

    is_llamacpp = False
    """It reads a GGUF as llama.cpp does, and so has llama.cpp's limits."""
    computes_here: ClassVar[bool] = True
    """It runs on this machine's cores while its taps are read."""
    may_run_source = False
    """Its values may come from the source's weights and not from the file's."""
    has_this_file = False
    """It is a server that has shown that it loaded this very file or checkpoint."""
    can_tokenize = False

    own_prompts: Mapping[str, list[int]] = {}
    """The only prompts that it can show, if it takes none of ours."""
    positions: Array | None = None
    """The positions of those tokens, if they do not count from 0."""
    declared: Declarations | None = None
    """What the user says of its rounding, if the engine cannot tell us itself."""
    max_tokens: int | None = None
    """The longest prompt that it takes, if that can be less than the model's context."""
    sizes: ServedSizes | None = None
    """The sizes of its model, if it may have loaded another one than ours."""
    server: Server | None = None
    """The server that renders its chats and stops its replies."""
    title: str | None = None
    """Its name for the verdict, if that is known only once it is opened."""
    lacks = ""
    """Says why it shows too little of what it computes to be judged, and what would change that."""
    pairs: Mapping[str, str] = {}
    """Its own name for each tap that was found by its values."""
    description: Sequence[str] = ()
    """Sentences about it for the report."""

    @property
    def reach(self) -> int | None:
        """Counts the tokens of the longest opening whose result it has shown, if that may be less than a prompt."""
        return None

    def respelled(self, token_ids: list[int]) -> list[int]:
        """Returns the nearest prompt that it can be given. One that takes only text splits that in its own way."""
        return token_ids

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        """Returns the ids that the engine makes of a text, if it `can_tokenize`."""
        raise NotImplementedError

    def feeds(self, tokens: int) -> list[Feed]:
        """Returns the other ways in which it can take the opening of a prompt of that many tokens."""
        return []

    def starting_at(self, position: int, tokens: int) -> Feed | None:
        """Returns the feed that starts a prompt at a late position, or None if it always starts at 0."""
        return None

    def trial(self) -> Trial | None:
        """Loads the file and decodes one token. Returns None if the engine cannot try that, or cannot load the file."""
        return None

    def gaps(self) -> list[str]:
        """Returns what it has failed to show so far, and what a pass needs."""
        return []

    def limits(self) -> list[str]:
        """Returns what a pass of this engine does not cover, besides longer prompts."""
        return ["The engine's cached decoding and its other kernels."]

    def close(self) -> None:
        """Frees what the engine holds."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ValueEngine(Engine, ABC):
    """Shows its values under its own names, so it can be judged on a family that has no built-in steps."""

    takes_keys = False

    @abstractmethod
    def show_values(
        self, token_ids: Sequence[int], feed: Feed, names: Collection[str] | None, *, once: bool = False
    ) -> ShownValues:
        """Returns the named values and the result. The first call gives no names, and gets all that there are.

        With `once`, the caller takes each value once, in the order of computation, and runs nothing else meanwhile.
        """

    def with_keys(self, keys: Mapping[str, bool | int | float | str]) -> "ValueEngine":
        """Returns the same engine on a file that has these keys instead, if it `takes_keys`."""
        raise NotImplementedError


class AnyFamilyEngine(ValueEngine, ABC):
    """Runs a GGUF with no help from our steps."""

    @abstractmethod
    def start(self) -> None:
        """Loads the file, and raises EngineError if the engine refuses it."""

    @abstractmethod
    def pool(self, kind: str) -> None:
        """Makes its result one vector for each prompt, or a reranker's scores, in place of logits."""

    @abstractmethod
    def on(self, model: ModelFiles) -> "AnyFamilyEngine":
        """Returns the same engine, with the same options, for another file."""

    @abstractmethod
    def logits(self, token_ids: Sequence[int]) -> Array: ...
