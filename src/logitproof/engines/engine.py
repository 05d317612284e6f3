"""An engine states here what it can do. `verify` goes by these statements, and never by an engine's class."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from logitproof.engines.feeds import Feed
from logitproof.engines.rounding import Rounding
from logitproof.engines.server_client import ServedSizes, ServerClient
from logitproof.formats.stored import Array
from logitproof.formats.traces import Declarations
from logitproof.model.model import ModelFiles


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


@dataclass(frozen=True)
class BlockOutputs:
    """Holds what an engine shows of one run of a model whose steps we do not know."""

    taps: dict[str, Array]
    """The output of each block, and the logits."""
    rounding: Rounding
    experts: dict[int, tuple[int, list[int]]]
    """For each block that has experts, how many it has and which ones were chosen."""


class Engine:
    """Runs a model. Each default below describes an engine that lacks that ability."""

    name: ClassVar[str]
    model: ModelFiles
    rounding = Rounding()

    is_llamacpp: ClassVar[bool] = False
    """It reads a GGUF as llama.cpp does, and so has llama.cpp's limits."""
    computes_here: ClassVar[bool] = True
    """It runs on this machine's cores while its taps are read."""
    may_run_source: ClassVar[bool] = False
    """Its values may come from the source's weights and not from the file's."""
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
    chat: ServerClient | None = None
    """The server that renders its chats and stops its replies."""
    description: Sequence[str] = ()
    """Sentences about it for the report."""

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

    def limits(self) -> list[str]:
        """Returns what a pass of this engine does not cover, besides longer prompts."""
        return ["The engine's cached decoding and its other kernels."]

    def close(self) -> None:
        """Frees what the engine holds."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AnyFamilyEngine(Engine, ABC):
    """Runs a GGUF with no help from our steps, so it takes a family that has none."""

    @abstractmethod
    def start(self) -> None:
        """Loads the file, and raises EngineError if the engine refuses it."""

    @abstractmethod
    def on(self, model: ModelFiles) -> "AnyFamilyEngine":
        """Returns the same engine, with the same options, for another file."""

    @abstractmethod
    def logits(self, token_ids: Sequence[int]) -> Array: ...

    @abstractmethod
    def block_outputs(self, token_ids: Sequence[int], feed: Feed) -> BlockOutputs: ...
