"""What keeps the pinned llama.cpp from loading a GGUF, as far as its header shows."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from gguf import GGUFValueType

from logitproof.families.gguf_keys import PER_BLOCK_KEYS
from logitproof.families.tensor_map import Stack
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile
from logitproof.formats.tensor_types import block_size
from logitproof.graph.operators import Lookup
from logitproof.model.model import NativeModel
from logitproof.model.vocabulary import key_of

_COUNTS = (
    *("context_length", "embedding_length", "block_count", "pooling_type", "expert_count", *PER_BLOCK_KEYS),
    *("attention.key_length", "attention.value_length", "rope.dimension_count", "rope.scaling.original_context_length"),
)
_REALS = ("rope.freq_base", "rope.scaling.factor", "rope.scaling.attn_factor", "attention.layer_norm_rms_epsilon")
_SPECIAL_TOKENS = ("bos", "eos", "eot", "eom", "unknown", "padding", "seperator", "mask")
_SEGMENT_EMBEDDING = "token_types.weight"


@dataclass(frozen=True)
class Obstacle:
    problem: str
    remedy: str


def load_obstacles(file: GGUFFile) -> Iterator[Obstacle]:
    architecture = file.metadata[ARCHITECTURE]
    blocks = file.metadata.get(f"{architecture}.block_count")
    expected = {f"{architecture}.{key}": GGUFValueType.UINT32 for key in _COUNTS}
    expected |= {f"{architecture}.{key}": GGUFValueType.FLOAT32 for key in _REALS}
    expected |= {f"tokenizer.ggml.{kind}_token_id": GGUFValueType.UINT32 for kind in _SPECIAL_TOKENS}
    for key, field in file.fields.items():
        if isinstance(field.value, list) and key.removeprefix(f"{architecture}.") in PER_BLOCK_KEYS:
            if len(field.value) != blocks:
                problem = f"{key} has {len(field.value)} values, but the file has {blocks} blocks."
                yield Obstacle(problem, f"Give {key} one value for each block, or convert again.")
        elif key in expected and field.type != expected[key]:
            found, wanted = field.type.name.lower(), expected[key].name.lower()
            problem = f"{key} is stored as {found}, and llama.cpp takes it only as {wanted}."
            yield Obstacle(problem, f"Store {key} as {wanted}, or convert again.")
    if segments := file.tensors.get(_SEGMENT_EMBEDDING):
        key, rows = key_of("segment_types"), prod(segments.shape[:-1])
        if (count := file.metadata.get(key, "absent")) != rows:
            yield Obstacle(f"{key} is {count}, but {_SEGMENT_EMBEDDING} has {rows} rows.", f"Set {key} to {rows}.")
    if retired := next((tensor for tensor in file.tensors.values() if tensor.converted_from), None):
        yield Obstacle(
            f"{retired.name} has the type {retired.converted_from}, which llama.cpp no longer loads.",
            f"Quantize again as {retired.type}. llama.cpp now rearranges that type for the processor as it loads.",
        )


def tensor_type(source: NativeModel, stack: Stack, type_name: str) -> str:
    """llama.cpp keeps vectors in float32, and falls back to float16 for rows that are not whole blocks."""
    if stack.members.keys() & source.graph.ops(Lookup).keys():
        return "I32"
    if stack.holds_vectors or stack.place.float32:
        return "F32"
    return "F16" if stack.shape[-1] % block_size(type_name) else type_name
