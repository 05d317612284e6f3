"""A family is a class with a model's settings, the steps that they make, and the places of its weights."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

from logitproof.families import gguf_keys as gguf
from logitproof.families.gguf_keys import ArchitectureKeys, is_neutral
from logitproof.families.limits import Count, CountOrZero, NonNegative, Size, SizeOrZero
from logitproof.families.places import OUTSIDE, PREDICTION, Places
from logitproof.families.settings import DeclaredSettings, fixed, key
from logitproof.families.tensor_map import Place, TensorMap
from logitproof.families.tiny import TinySizes
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.gguf_writer import Plain
from logitproof.formats.stored import Array
from logitproof.graph.builder import Builder
from logitproof.graph.graph import Extent, Graph
from logitproof.graph.operators import Activate, Function, Norm, Pooling, RmsNorm, Scores
from logitproof.graph.rope import Rope, single
from logitproof.graph.step import Op
from logitproof.layers.attention import grouped_heads
from logitproof.layers.ffn import Experts

PredictionBlocks = Literal["unknown", "dropped", "kept"]
FUNCTIONS: dict[str, Function] = {
    **dict.fromkeys(("swish", "silu"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh"), "gelu_tanh"),
    "gelu": "gelu_erf",
    "relu2": "relu2",
    "relu": "relu",
}
"""This maps transformers' names of activations to ours."""


def width_per_head(model: "Family") -> int:
    return model.width // model.heads


def usual_scale(model: "Family") -> float:
    return single(model.head_size**-0.5)


def _read_vocab_size(model: "Family") -> int:
    tokens = model.keys.file.metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, list):
        return int(model.keys.get("vocab_size", Size))
    if (size := model.keys.get("vocab_size", Size, absent=len(tokens))) != len(tokens):
        raise model.keys.error("vocab_size", f"{size} contradicts the vocabulary's {len(tokens)} tokens")
    return len(tokens)


def _read_layers(model: "Family") -> int:
    if (layers := int(model.keys.get("block_count", Count)) - model.prediction_layers) < 1:
        raise model.variant("all of its blocks predict further tokens")
    return layers


class Family(DeclaredSettings, ABC):
    architecture: ClassVar[str]
    """This is GGUF's `general.architecture`. Of the families that share one, the first that `suits` a file reads it."""
    model_type: ClassVar[str]
    other_model_types: ClassVar[list[str]] = []
    """Configs may name the family in these ways too. Subclasses do not inherit them."""
    wrappers: ClassVar[list[str]] = []
    """These multimodal models have the family as their default text model. Subclasses do not inherit them."""

    block: ClassVar[Places]
    outside: ClassVar[Places] = OUTSIDE
    """These two place the weights of a block, and those outside the blocks."""
    blocks: ClassVar[str] = "model.layers"
    """This names the checkpoint's list of blocks."""
    buffers: ClassVar[str] = r".*\.rotary_emb\.inv_freq"
    """This pattern matches tensors that checkpoints may carry and that transformers does not load for a pass."""
    renames: ClassVar[Mapping[str, str]] = {}
    """This maps patterns for other names of a checkpoint's tensors to ours. `{layers}` is the number of blocks."""
    always_biased: ClassVar[list[str]] = []
    """These roles have a bias in every checkpoint."""
    usual_pooling: ClassVar[Pooling | None] = None
    """An encoder pools in this way where the model names no other."""
    norm_offset: ClassVar[float] = 0.0
    """The checkpoint adds this to a norm's stored weight. GGUF stores the sum."""

    prediction_blocks: ClassVar[PredictionBlocks] = "unknown"
    """This says whether llama.cpp knows such blocks here, and if so, what its converter does with them."""
    needs_own_head: ClassVar[bool] = False
    """If this is set, llama.cpp does not take the embedding for an absent output head."""
    reads_yarn_betas: ClassVar[bool] = False
    variant_gguf_keys: ClassVar[list[str]] = []
    """llama.cpp reads these keys and we do not, so a file that sets one has no native reference."""
    usual_limits: ClassVar[list[str]] = []
    """For these causes no GGUF can describe the published models, so `convert` writes the nearest one."""
    rope_tables: ClassVar[tuple[str, ...]] = ()
    """llama.cpp loads these tensors of RoPE factors."""
    llamacpp_labels: ClassVar[Mapping[str, str]] = {}
    """This gives, by role, each label of a llama.cpp node that is not the usual one. An empty label means no node.

    A label in capitals names the ggml operation that uses the role's weight instead.
    """

    vocab_size: Size = key("vocab_size", "vocab_size", read=_read_vocab_size)
    layers: Count = key("num_hidden_layers", "block_count", read=_read_layers, write=lambda model: model.stored_layers)
    context_length: Size = key("max_position_embeddings", "context_length")
    width: Size = key("hidden_size", "embedding_length")
    prediction_layers: CountOrZero = key(
        gguf=gguf.PREDICTION_LAYERS, default=0, null=0, zero=0, write=lambda model: model.prediction_layers or None
    )
    """These blocks are stored after the others. They predict further tokens, and no pass runs them."""
    ffn_width: Size = key("intermediate_size", gguf.FFN_WIDTH)
    heads: Count = key("num_attention_heads", gguf.HEADS)
    kv_heads: Count = key(
        "num_key_value_heads", gguf.KV_HEADS, null=lambda model: model.heads, absent=lambda model: model.heads
    )
    head_size: Count = key("head_dim", gguf.KEY_LENGTH, null=width_per_head, absent=width_per_head)
    value_size: int = fixed(gguf.VALUE_LENGTH, lambda model: model.head_size)
    epsilon: NonNegative = key("rms_norm_eps", gguf.RMS_EPSILON, default=1e-6)
    attention_scale: float = key(default=usual_scale)
    causal: bool = key(gguf=gguf.CAUSAL, default=True, absent=True, write=lambda model: None if model.causal else False)
    activation: str = key("hidden_act", default="silu")
    tied_head: bool = key(
        "tie_word_embeddings", default=False, absent=lambda model: "output.weight" not in model.keys.file.tensors
    )
    biased: frozenset[str] = key(lambda model: frozenset(model.config_biases()), absent=frozenset())
    """These roles, or single taps, have a bias. A GGUF shows them by its tensors."""
    expert_count: int = fixed(gguf.EXPERT_COUNT, 0, written=False)
    experts_used: int = fixed(gguf.EXPERTS_USED, 0, written=False)
    window: SizeOrZero | None = None
    pooling: Pooling | None = None

    @abstractmethod
    def build(self, g: Builder) -> Graph: ...

    @staticmethod
    def tiny(sizes: TinySizes) -> dict[str, Any]:
        """Returns the config keys of a small test model, besides the sizes that every family has."""
        return {}

    def check(self) -> None:
        for count in map(self.kv_heads_in, range(self.layers)):
            if count and self.heads % count:
                self.refuse(f"{self.heads} query heads do not divide among {count} key and value heads", gguf.HEADS)
        if self.activation not in FUNCTIONS:
            raise self.variant(f"the config names the activation {self.activation!r}")

    def config_biases(self) -> set[str]:
        return set(self.always_biased)

    def block_places(self, layer: int) -> Places:
        return self.block

    def places(self, layer: int | None) -> Places:
        """Places the weights of one block, or for None, those outside the blocks."""
        return self.outside if layer is None else {**PREDICTION, **self.block_places(layer)}

    @classmethod
    def suits(cls, tensors: Collection[str]) -> bool:
        """Says whether this family, of those that share an architecture, is the one for a GGUF with these tensors."""
        return True

    def as_stored(self) -> "Family":
        """Returns these settings in the class that has their architecture, where a `model_type` has several."""
        return self

    @classmethod
    def config_values(cls, model: Any) -> dict[str, Any] | None:
        """Returns the nearest `config.json`, for running a GGUF in transformers, or None if the family writes none."""
        return None

    def is_idle(self, name: str) -> bool:
        """Says whether no pass reads this tensor of a checkpoint or a GGUF."""
        return bool(re.fullmatch(self.buffers, name))

    @staticmethod
    def approximates(wanted: Op, found: Op) -> bool:
        """Says whether `found` is llama.cpp's stand-in for `wanted`, and too close to it to make the model wrong."""
        return False

    def gguf_tables(self) -> dict[str, Array]:
        """Returns the GGUF tensors that hold settings and not weights."""
        return {}

    def implied_keys(self) -> dict[str, Plain]:
        """Returns the keys that a GGUF may have without saying anything new."""
        return self.gguf_keys()

    @property
    def output_width(self) -> int:
        """Returns the width of the last block's output."""
        return self.width

    @property
    def stored_layers(self) -> int:
        return self.layers + self.prediction_layers

    @property
    def norm(self) -> Norm:
        return RmsNorm(epsilon=self.epsilon)

    @property
    def activate(self) -> Activate:
        return Activate(function=FUNCTIONS[self.activation])

    def kv_heads_in(self, layer: int) -> int:
        return self.kv_heads

    def rope_in(self, layer: int) -> Rope | None:
        return None

    def window_in(self, layer: int) -> int | None:
        return self.window

    def scores_in(self, layer: int) -> Scores:
        head_map = grouped_heads(self.heads, self.kv_heads_in(layer))
        size, scale, window = self.head_size, self.attention_scale, self.window_in(layer)
        return Scores(head_size=size, head_map=head_map, scale=scale, causal=self.causal, window=window)

    def experts_in(self, layer: int) -> Experts | None:
        return None

    def flags(self, layers: Collection[int]) -> list[bool]:
        """Returns a flag for each stored block."""
        return [layer in layers for layer in range(self.stored_layers)]

    def all_but_every(self, period: int) -> frozenset[int]:
        """Returns all blocks but each `period`th, counting from 1. A period of 0 leaves none out."""
        return frozenset(layer for layer in range(self.layers) if not period or (layer + 1) % period)

    def layers_of_type(self, layer_types: Collection[str], *kinds: str) -> frozenset[int]:
        if len(layer_types) != self.layers:
            raise self.config.error(f"layer_types has {len(layer_types)} entries for {self.layers} blocks")
        return frozenset(layer for layer, kind in enumerate(layer_types) if kind in kinds)

    @classmethod
    def has_model_type(cls, name: object) -> bool:
        return name in (cls.model_type, *vars(cls).get("other_model_types", ()))

    @classmethod
    def needed_keys(cls) -> set[str]:
        """Returns the GGUF keys without which llama.cpp refuses a file that we can read."""
        return {each.gguf for each in cls.declarations.values() if each.gguf and each.needed}

    @classmethod
    def ignored_keys(cls) -> set[str]:
        """Returns the GGUF keys that llama.cpp ignores, although transformers has their settings."""
        ignored = {each.gguf for each in cls.declarations.values() if each.gguf and each.ignored}
        betas = {"rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"}
        return ignored if cls.reads_yarn_betas else ignored | betas

    @classmethod
    def read_gguf(cls, file: GGUFFile) -> tuple[Self, tuple[str, ...]]:
        """Returns the settings, and the keys that say more but that neither llama.cpp nor transformers would read."""
        keys = ArchitectureKeys(file)
        if name := next((name for name in cls.variant_gguf_keys if not is_neutral(keys.stated.get(name))), None):
            raise keys.variant(f"{cls.architecture}.{name} is set")
        model = cls.read_keys(keys)
        # llama.cpp reads these for every architecture.
        keys.require("embedding_length_out", 0, model.output_width)
        if cls.prediction_blocks == "unknown":
            keys.require(gguf.PREDICTION_LAYERS, 0)
        implied = model.implied_keys()
        # Pooling is read in the same way for every architecture.
        unread = [name for name, value in keys.unread().items() if value != implied.get(name)]
        return model, tuple(f"{cls.architecture}.{name}" for name in unread if name != "pooling_type")

    def own_name(self, name: str) -> str:
        """Returns the name by which `places` knows a checkpoint's tensor or module."""
        for pattern, replacement in self.renames.items():
            name = re.sub(pattern, replacement.format(layers=self.layers), name)
        return name

    def graph(self) -> Graph:
        sizes = Extent(
            vocab_size=self.vocab_size, width=self.width, layers=self.layers, context_length=self.context_length
        )
        return self.build(Builder(sizes, self.biased, self.pooling or self.usual_pooling))

    def tensor_map(self, *, in_gguf: bool, present: Collection[str] = ()) -> TensorMap:
        def places(layer: int | None) -> dict[str, Place]:
            sides = {role: both[in_gguf] for role, both in self.places(layer).items()}
            return {role: Place(side) if isinstance(side, str) else side for role, side in sides.items()}

        return TensorMap(places, "blk" if in_gguf else self.blocks, present)


class WholeHeads(Family):
    """A mixin for families whose heads always divide the width, so that no key states their size."""

    head_size = fixed(gguf.KEY_LENGTH, width_per_head, written=False)
    value_size = fixed(gguf.VALUE_LENGTH, width_per_head, written=False)
