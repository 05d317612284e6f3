"""A family says how a config and a GGUF state a model's settings, which steps they make, and where its weights are."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar

from logitproof.families.gguf_keys import PREDICTION_LAYERS, ArchitectureKeys
from logitproof.families.tensor_map import Place, TensorMap
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.gguf_writer import Plain
from logitproof.formats.stored import Array
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Extent, Graph
from logitproof.graph.operators import Pooling
from logitproof.graph.step import Op

Places = Mapping[str, tuple[str | Place, str | Place]]
"""For each role, its place in a checkpoint and in a GGUF. A name alone stands for a plain place."""

GGUFValues = tuple[dict[str, Plain], dict[str, Array]]
"""The keys under the architecture's name, and the tensors that hold settings and not weights."""


@dataclass(frozen=True, kw_only=True)
class Hyperparameters(Extent):
    """Everything but the weights that decides what a model computes. Each family adds its own."""

    tied_head: bool
    biased: frozenset[str] = frozenset()
    """The roles, or the single taps, that have a bias."""
    prediction_layers: int = 0
    """Blocks that are stored after the others, which predict further tokens and which no pass runs."""
    pooling: Pooling | None = None


Own = TypeVar("Own", bound=Hyperparameters)


@dataclass(frozen=True, kw_only=True)
class Family(ABC, Generic[Own]):
    architecture: str
    """GGUF's `general.architecture`."""
    model_type: str
    """transformers' `model_type`."""
    blocks: str = "model.layers"
    """The checkpoint's list of blocks."""
    buffers: str = r".*\.rotary_emb\.inv_freq"
    """A pattern for the tensors that checkpoints may carry and that transformers does not load for a pass."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """From patterns for other names of a checkpoint's tensors to ours. `{layers}` is the number of blocks."""
    prediction_blocks: Literal["unknown", "dropped", "kept"] = "unknown"
    """Whether llama.cpp knows them for this architecture, and if so, what its converter does with them."""
    needs_own_head: bool = False
    """Whether llama.cpp never takes the embedding for an absent output head."""
    needed_keys: tuple[str, ...] = ()
    """Keys without which llama.cpp refuses a file, though `read_keys` can tell the model from the others."""
    reads_yarn_betas: bool = False
    """Whether llama.cpp does, for this architecture."""
    usual_limits: frozenset[str] = frozenset()
    """The causes for which no GGUF can describe the published models, so that `convert` writes the nearest one."""
    ignored_keys: frozenset[str] = frozenset()
    """GGUF keys for settings that transformers has for this architecture's families, and that llama.cpp ignores."""
    rope_tables: tuple[str, ...] = ()
    """The tensors of RoPE factors that llama.cpp loads for this architecture."""
    llamacpp_labels: Mapping[str, str] = field(default_factory=dict)
    """By role, the labels of llama.cpp's nodes that differ from its usual ones. An empty one means no node."""

    @abstractmethod
    def read_config(self, values: Mapping[str, Any], path: Path) -> tuple[Own, tuple[str, ...]]:
        """As transformers reads them, with the keys that are set and that it does not compute with."""

    @abstractmethod
    def read_keys(self, keys: ArchitectureKeys) -> Own:
        """As llama.cpp reads them."""

    @abstractmethod
    def gguf_values(self, settings: Own) -> GGUFValues:
        """The nearest that GGUF comes. Read them back to learn whether they hold all of the settings."""

    @abstractmethod
    def build(self, g: Builder, settings: Own) -> Graph: ...

    @abstractmethod
    def places(self, settings: Own, layer: int | None) -> Places:
        """Of one block's weights, or for None, of those outside the blocks."""

    def config_values(self, settings: Own) -> dict[str, Any] | None:
        """The nearest that config.json comes, for running a GGUF in transformers. None if it is not written."""
        return None

    def suits(self, tensors: Collection[str]) -> bool:
        """Chooses among the families of one architecture."""
        return True

    def for_settings(self, settings: Own) -> Self:
        """Chooses among the architectures of one `model_type`."""
        return self

    def own_name(self, name: str, settings: Own) -> str:
        """The name by which `places` knows a checkpoint's tensor or module."""
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement.format(layers=settings.layers), name)
        return name

    def output_width(self, settings: Own) -> int:
        """Of the last block's output."""
        return settings.width

    def is_idle(self, name: str, settings: Own) -> bool:
        """Whether no pass reads that tensor of a checkpoint or a GGUF."""
        return bool(re.fullmatch(self.buffers, name))

    def approximates(self, wanted: Op, found: Op) -> bool:
        """Whether `found` is llama.cpp's stand-in for `wanted`, and too close to it to make the model wrong."""
        return False

    def implied_keys(self, settings: Own) -> dict[str, Plain]:
        """Those that a GGUF may have without saying anything new."""
        return self.gguf_values(settings)[0]

    def read_gguf(self, file: GGUFFile) -> tuple[Own, tuple[str, ...]]:
        """With the keys that say more than the settings do, and that neither llama.cpp nor transformers would read."""
        settings = self.read_keys(keys := ArchitectureKeys(file))
        # llama.cpp reads these for every architecture.
        keys.require("embedding_length_out", 0, self.output_width(settings))
        if self.prediction_blocks == "unknown":
            keys.require(PREDICTION_LAYERS, 0)
        implied = self.implied_keys(settings)
        # Pooling is read in the same way for every architecture.
        unread = [key for key, value in keys.unread().items() if value != implied.get(key) and key != "pooling_type"]
        return settings, tuple(f"{self.architecture}.{key}" for key in unread)

    def graph(self, settings: Own) -> Graph:
        return self.build(Builder(settings, settings.biased, settings.pooling), settings)

    def tensor_map(self, settings: Own, in_gguf: bool, present: Collection[str] = ()) -> TensorMap:
        def places(layer: int | None) -> dict[str, Place]:
            sides = {role: both[in_gguf] for role, both in self.places(settings, layer).items()}
            return {role: Place(side) if isinstance(side, str) else side for role, side in sides.items()}

        return TensorMap(places, "blk" if in_gguf else self.blocks, present)
