"""The settings and weights of Qwen4-exp's n-gram embedding, which both programs call PLE."""

from functools import partial
from typing import Annotated, Any

from logitproof.families.family import Family
from logitproof.families.limits import Count, Size, SizeOrZero, between
from logitproof.families.places import Places
from logitproof.families.settings import config_key, key
from logitproof.families.tensor_map import Place
from logitproof.families.transforms import Shift
from logitproof.formats.gguf_writer import Uint64List
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.graph.ngrams import NgramEmbed
from logitproof.layers.ngrams import Ngrams

LAYERS, _TABLE = "ple.layers", "per_layer_token_embd"
_HEAD_SIZE, _HEAD_ROWS = "embedding_length_per_layer_input", "ple.head_vocab_sizes"
_ngram_key = partial(key, when=lambda model: model.ngram_layer is not None)


def _config_layer(model: "WithNgrams") -> int | None:
    if len(layers := set(model.ple_layer_ids or ())) > 1:
        raise model.variant("several blocks have an n-gram embedding")
    return layers.pop() - 1 if layers else None


def _read_layer(model: "WithNgrams") -> int | None:
    layers = model.keys.array(LAYERS) or []
    if len(layers) > 1 or not all(type(each) is int for each in layers):
        raise model.keys.error(LAYERS, "expected the number of one block")
    return layers[0] if layers else None


def _config_head_size(model: "WithNgrams") -> int:
    size, rest = divmod(model.ple_embed_dim or model.width, model.ngram_heads)
    if rest:
        raise model.config.error(f"ple_embed_dim does not divide among {model.ngram_heads} heads")
    return size


def _config_boundary(model: "WithNgrams") -> int:
    """Of several end tokens, transformers takes the first. llama.cpp's converter writes the last."""
    if (ends := model.eos_token_id) in (None, []):
        raise model.config.error("eos_token_id is missing, and the n-gram embedding needs it")
    return ends[0] if isinstance(ends, list) else int(ends or 0)


def _config_rows(model: "WithNgrams") -> int:
    multiple = model.make_ngram_vocab_size_divisible_by
    return -(-sum(model.ngram_sizes) // multiple) * multiple


def _read_rows(model: "WithNgrams") -> int:
    table = model.keys.file.tensors.get(f"{_TABLE}.weight")
    return max(model.used_rows, table.shape[0] if table else 0)


def _hash_numbers(buffer: str, gguf: str, count: str) -> Any:
    """Declares numbers that a checkpoint stores as a tensor. The setting named `count` says how many there are."""

    def checked(model: Family, numbers: list[int]) -> Uint64List:
        wanted = getattr(model, count)
        if len(numbers) < wanted or not all(type(each) is int and each >= 0 for each in numbers):
            model.refuse(f"expected {wanted} numbers as {buffer if model.is_from_config else gguf}", gguf)
        return Uint64List(numbers[:wanted])

    def from_checkpoint(model: Family) -> Uint64List:
        tensors = read_checkpoint_tensors(model.config.path.parent).items()
        found = [
            tensor for name, tensor in tensors if name.endswith(f".ple_embedding.{buffer}") and tensor.type == "I64"
        ]
        return checked(model, found[0].raw().view("<i8").ravel().tolist() if found else [])

    return _ngram_key(from_checkpoint, gguf, read=lambda model: checked(model, model.keys.array(gguf) or []))


class WithNgrams(Family):
    ple_layer_ids: list[Count] | None = config_key(None)
    ple_embed_dim: Size | None = config_key(None)
    make_ngram_vocab_size_divisible_by: Size = config_key(128)
    eos_token_id: SizeOrZero | list[SizeOrZero] | None = config_key(None)
    ngram_layer: int | None = key(
        _config_layer,
        LAYERS,
        read=_read_layer,
        write=lambda model: None if model.ngram_layer is None else [model.ngram_layer],
    )
    ngram_length: Annotated[int, between(2, 8)] = _ngram_key("ngram_size", "ple.ngram_size", default=3)
    heads_per_length: Count = _ngram_key("heads_per_ngram", "ple.heads_per_ngram", default=8)
    ngram_head_size: Size = _ngram_key(_config_head_size, _HEAD_SIZE)
    ngram_convolution_length: Count = _ngram_key("ple_conv_kernel_size", "ple.conv_kernel", default=4)
    ngram_boundary: SizeOrZero = _ngram_key(_config_boundary, "ple.eos_token_id")
    image_token: SizeOrZero | None = _ngram_key(gguf="ple.image_token_id", default=None, zero=None)
    ngram_multipliers = _hash_numbers("layer_multipliers", "ple.layer_multipliers", "ngram_length")
    ngram_offsets = _hash_numbers("ngram_heads_offsets", "ple.head_offsets", "ngram_heads")
    ngram_sizes = _hash_numbers("ngram_heads_vocab_sizes", _HEAD_ROWS, "ngram_heads")
    ngram_rows: int = _ngram_key(_config_rows, absent=_read_rows)

    @property
    def ngram_heads(self) -> int:
        return (self.ngram_length - 1) * self.heads_per_length

    @property
    def used_rows(self) -> int:
        return int(max(offset + size for offset, size in zip(self.ngram_offsets, self.ngram_sizes, strict=True)))

    @property
    def ngrams(self) -> Ngrams | None:
        if self.ngram_layer is None:
            return None
        hashing = NgramEmbed(
            multipliers=tuple(self.ngram_multipliers),
            sizes=tuple(self.ngram_sizes),
            offsets=tuple(self.ngram_offsets),
            boundary=self.ngram_boundary,
        )
        return Ngrams(
            layer=self.ngram_layer,
            hashing=hashing,
            rows=self.ngram_rows,
            head_size=self.ngram_head_size,
            convolution_length=self.ngram_convolution_length,
        )

    def check(self) -> None:
        super().check()
        if self.ngrams and not (all(self.ngram_sizes) and self.used_rows <= self.ngram_rows):
            self.refuse("an n-gram head has no rows, or rows beyond the table", _HEAD_ROWS)
        if self.ngrams and not self.is_from_config and self.ngram_heads * self.ngram_head_size != self.width:
            self.refuse("llama.cpp needs an n-gram embedding that is as wide as the model", _HEAD_SIZE)

    def places(self, layer: int | None) -> Places:
        places = super().places(layer)
        if layer is None:
            table = f"{self.blocks}.{self.ngram_layer}.ple.ple_embedding.ngram_embedding"
            return {**places, "embed_ngrams": (table, _TABLE)}
        if layer != self.ngram_layer:
            return places
        kernel = Place("ple.conv1d", shape=(self.output_width, 1, self.ngram_convolution_length))
        norms = {"ngram_q_norm": "query", "ngram_k_norm": "key", "ngram_norm": "conv"}
        return {
            **places,
            **{role: (Place(f"ple.norm_{name}", Shift(-1.0)), f"ple_norm_{name}") for role, name in norms.items()},
            "ngram_k": ("ple.key_proj", "ple_key"),
            "ngram_v": ("ple.value_proj", "ple_value"),
            "ngram_conv": (kernel, "ple_conv1d"),
        }
