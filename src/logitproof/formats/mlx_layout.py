"""Undoes what mlx-lm changes in a checkpoint's tensors as it loads them, since it saves them in that form."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from logitproof.errors import InputError, UnsupportedError
from logitproof.formats.stored import ALL_ROWS, Array, JoinedTensor, Rows, StoredTensor, TensorView

Tensors = dict[str, StoredTensor]

# In these families, mlx-lm multiplies or shifts weights in ways that are not undone here.
_ALTERED = r"falcon_h1|step3p\d.*|muse_spark.*|baichuan_m1|bailing_moe.*"
_NUMBERED = {r"\.gate_proj\.": ".w1.", r"\.down_proj\.": ".w2.", r"\.up_proj\.": ".w3."}
_RENAMES = {
    "gpt2": {r"^model\.": "transformer."},
    "gpt_neox": {r"^model\.h\.": "model.layers.", r"^model\.embed_out": "embed_out", r"^model\.": "gpt_neox."},
    "qwen3_(5|vl).*|gemma4.*": {r"^language_model\.model\.": "model.language_model.", r"^language_model\.": ""},
    "nemotron_h": {r"\.fc1\.": ".up_proj.", r"\.fc2\.": ".down_proj."},
    "lfm2_moe|mixtral|minimax.*|phimoe": _NUMBERED,
}
# The gate and the up projection of these modules are published as one tensor. Its name is followed by the down's.
_FUSED = {
    ("granitemoe.*", "switch_mlp"): ("input_linear.weight", "output_linear.weight"),
    ("granitemoehybrid", "mlp"): ("shared_mlp.input_linear.weight", "shared_mlp.output_linear.weight"),
    ("qwen3_vl_moe", "switch_mlp"): ("experts.gate_up_proj", "experts.down_proj"),
    ("gemma4.*", "switch_glu"): ("gate_up_proj", "down_proj"),
    ("gpt_oss", "experts"): ("experts.gate_up_proj", "experts.down_proj"),
}
_SHIFTED_NORMS = r"(\.(input_layernorm|post_attention_layernorm|q_norm|k_norm)|model\.norm)\.weight$"


@dataclass(frozen=True, eq=False, kw_only=True)
class _Computed(StoredTensor):
    """Holds a small tensor that is computed when it is first read. Its `offset` counts from the first value."""

    values: Callable[[], Array]

    @classmethod
    def of(cls, origin: StoredTensor, shape: tuple[int, ...], values: Callable[[], Array]) -> StoredTensor:
        place = (origin.name, "F32", shape, origin.path, 0, 4 * int(np.prod(shape)), origin.type)
        return cls(*place, values=cache(values))

    def raw(self, rows: Rows = ALL_ROWS) -> Array:
        own = self.values().ravel().view(np.uint8)[self.offset : self.offset + self.nbytes]
        return own.reshape(self.row_count, -1)[rows].copy()


def in_published_layout(stored: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> Tensors:
    """Returns the tensors under the names, and with the shapes and values, that transformers knows."""
    kind, tensors = str(config.get("model_type")), dict(stored)
    if tensors and re.fullmatch(_ALTERED, kind):
        folder = next(iter(tensors.values())).path.parent
        raise UnsupportedError(f"{folder}: mlx-lm rescales the weights of {kind!r} models, and that cannot be undone")
    kernels = [name for name, each in tensors.items() if _is_turned_kernel(name, each)]
    for name in kernels:
        tensors[name] = replace(tensors[name], shape=(tensors[name].shape[0], 1, tensors[name].shape[1]))
    for name, tensor in stored.items():
        # mlx-lm also goes by the kernels to tell whether it has added the 1 already.
        if kernels and re.fullmatch("qwen3_5.*|qwen3_next", kind) and re.search(_SHIFTED_NORMS, name):
            tensors[name] = _less_one(tensor)
        elif kind == "gpt2" and re.search(r"\.c_(attn|proj|fc)\.weight$", name) and len(tensor.shape) == 2:
            tensors[name] = _transposed(tensor)
        elif name.endswith(".embed_q.weight"):
            _join_latent(tensors, name.removesuffix("embed_q.weight"))
    for (pattern, module), names in _FUSED.items():
        for name in stored if re.fullmatch(pattern, kind) else ():
            if name.endswith(ending := f".{module}.gate_proj.weight"):
                _fuse(tensors, name.removesuffix(ending), module, names, alternating=kind == "gpt_oss")
    renames = next((each for pattern, each in _RENAMES.items() if re.fullmatch(pattern, kind)), {})
    return {
        _renamed(name, renames): each for name, tensor in tensors.items() for name, each in _unstacked(name, tensor)
    }


def _is_turned_kernel(name: str, tensor: StoredTensor) -> bool:
    return bool(re.search(r"conv(1d)?\.weight$", name)) and len(tensor.shape) == 3 and tensor.shape[2] == 1


def _less_one(gains: StoredTensor) -> StoredTensor:
    return _Computed.of(gains, gains.shape, lambda: gains.rows() - np.float32(1))


def _transposed(matrix: StoredTensor) -> StoredTensor:
    return TensorView.of(matrix, np.arange(matrix.shape[1]), transposed=True)


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _unstacked(name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    if ".switch_mlp." not in name or len(tensor.shape) != 3:
        yield name, tensor
        return
    for expert, matrix in enumerate(_matrices(tensor)):
        yield name.replace(".switch_mlp.", f".experts.{expert}."), matrix


def _matrices(stack: StoredTensor) -> list[StoredTensor]:
    height = stack.shape[-2]
    return [stack.part(first, height) for first in range(0, stack.row_count, height)]


def _taken(tensors: Tensors, names: Sequence[str]) -> list[StoredTensor]:
    """Removes tensors that belong together. All must be there, and have the same number of matrices."""
    first = next(tensors[name] for name in names if name in tensors)
    for name in names:
        if name not in tensors or len(shape := tensors[name].shape) < 2 or shape[:-2] != first.shape[:-2] or 0 in shape:
            raise InputError(f"{first.path}: tensor {name!r} is missing, or does not fit {first.name!r}")
    return [tensors.pop(name) for name in names]


def _in_turns(parts: Sequence[StoredTensor], turns: int) -> StoredTensor:
    """Joins matrices whose rows take so many turns."""
    whole = JoinedTensor.of(parts[0].name, [replace(each, shape=(each.row_count, each.shape[-1])) for each in parts])
    rows = np.split(np.arange(whole.row_count), np.cumsum([each.row_count for each in parts[:-1]]))
    return TensorView.of(whole, np.hstack([each.reshape(turns, -1) for each in rows]).ravel())


def _join_latent(tensors: Tensors, module: str) -> None:
    """Rebuilds latent attention's `kv_b_proj`, which has each head's keys and then its values."""
    keys, values = _taken(tensors, [f"{module}embed_q.weight", f"{module}unembed_out.weight"])
    heads = list(map(_transposed, _matrices(keys)))
    tensors[f"{module}kv_b_proj.weight"] = _in_turns([JoinedTensor.of(keys.name, heads), values], len(heads))


def _fuse(tensors: Tensors, block: str, module: str, names: tuple[str, str], *, alternating: bool) -> None:
    both, last = (f"{block}.{name}" for name in names)
    stems = [f"{block}.{module}.{role}_proj" for role in ("gate", "up", "down")]
    gate, up, tensors[last] = _taken(tensors, [f"{stem}.weight" for stem in stems])
    if gate.shape != up.shape:
        raise InputError(f"{up.path}: tensor {up.name!r} does not have the shape of {gate.name!r}")
    *stack, height, width = gate.shape
    fused = _in_turns([gate, up], gate.row_count // (1 if alternating else height))
    tensors[both] = replace(fused, shape=(*stack, 2 * height, width))
    if alternating:
        # These keep a row for each output, as gpt-oss's published `_blocks` do.
        tensors |= {name: replace(tensors[name], by_row=True) for name in (both, last)}
        *biases, tensors[f"{last}_bias"] = _taken(tensors, [f"{stem}.bias" for stem in stems])
        if any(each.shape != gate.shape[:-1] for each in biases):
            raise InputError(f"{gate.path}: the biases of {stems[0]!r} and {stems[1]!r} do not fit their weights")
        tensors[f"{both}_bias"] = _Computed.of(
            biases[0], (*stack, 2 * height), lambda: np.stack([each.rows() for each in biases], axis=-1)
        )
