"""Faults planted in a float32 GGUF, before it is quantized, or in its source."""

import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from gguf import PoolingType, TokenType

from logitproof.contract.planting.checkpoints import END_OF_TURN, SPARE_CONTROL
from logitproof.contract.planting.configs import CONTEXT, VOCABULARY
from logitproof.formats.gguf_reader import ARCHITECTURE, GGUFFile
from logitproof.formats.gguf_writer import PendingTensor
from logitproof.formats.stored import Array

NOWHERE = -1
"""What a planter returns for a fault that is in no block. None says that the family cannot have the fault."""


@dataclass
class Draft:
    """A GGUF and its source, open to change."""

    source: Path
    scratch: Path
    random: Random
    keys: dict[str, Any]
    tensors: dict[str, Array]
    spoiled: list[str] = field(default_factory=list)
    """Tensors that get a NaN afterwards, because the quantizer refuses one."""
    blame: str = "file"
    """The engine's, where no GGUF could mend the difference."""
    is_warning: bool = False
    needs_quantizing: bool = False

    @classmethod
    def of(cls, file: GGUFFile, source: Path, scratch: Path, random: Random) -> "Draft":
        tensors = {name: each.rows().reshape(each.shape).copy() for name, each in file.tensors.items()}
        return cls(source, scratch, random, file.metadata, tensors)

    def pending(self) -> list[PendingTensor]:
        values = {name: np.ascontiguousarray(each, np.float32) for name, each in self.tensors.items()}
        return [PendingTensor(name, "F32", each.shape, each.copy) for name, each in values.items()]

    def key(self, name: str) -> str:
        return name if name.startswith("tokenizer.") else f"{self.keys[ARCHITECTURE]}.{name}"

    def get(self, name: str) -> Any:
        return self.keys.get(self.key(name))

    def set(self, name: str, value: Any) -> None:
        self.keys[self.key(name)] = value
        if value is None:
            del self.keys[self.key(name)]

    def pick(self, pattern: str, test: Callable[[Array], bool] = lambda _: True) -> str | None:
        names = [name for name, values in self.tensors.items() if re.fullmatch(pattern, name) and test(values)]
        return self.random.choice(names) if names else None

    def edit_source(self, name: str, **changes: Any) -> None:
        self.write_to_source(name, json.loads((self.source / name).read_bytes()) | changes)

    def write_to_source(self, name: str, content: object) -> None:
        if not self.source.is_relative_to(self.scratch / "source"):
            shutil.rmtree(self.scratch / "source", ignore_errors=True)
            self.source = Path(shutil.copytree(self.source, self.scratch / "source"))
        (self.source / name).parent.mkdir(exist_ok=True)
        (self.source / name).write_text(json.dumps(content))


FilePlanter = Callable[[Draft], int | None]
"""Returns the first block affected."""
PLANTERS: list[tuple[str, FilePlanter]] = []
_MATRIX = r"blk\.\d+\.(attn_(q|k|v|qkv|output)|ffn_(gate|up|down)(_exps)?)\.weight"


def _plants(cause: str) -> Callable[[FilePlanter], FilePlanter]:
    def register(planter: FilePlanter) -> FilePlanter:
        PLANTERS.append((cause, planter))
        return planter

    return register


def _changed(draft: Draft, name: str | None, change: Callable[[Array], Array]) -> int | None:
    if name is None:
        return None
    draft.tensors[name] = change(draft.tensors[name])
    return _block(name)


def _block(name: str) -> int:
    return int(name.split(".")[1]) if name.startswith("blk.") else NOWHERE


def _permuted(rows: Array, heads: int, undo: bool = False) -> Array:
    shape = (heads, -1, 2) if undo else (heads, 2, -1)
    return np.asarray(rows[np.arange(len(rows)).reshape(shape).swapaxes(1, 2).ravel()])


def _first_global_block(draft: Draft) -> int:
    return 5 if draft.get("rope.freq_base_swa") else 0


@_plants("rope_pairing")
def the_other_familys_order(draft: Draft) -> int:
    heads, kv_heads, size = (draft.get(f"attention.{key}") for key in ("head_count", "head_count_kv", "key_length"))
    for name, values in draft.tensors.items():
        if part := re.fullmatch(r"blk\.\d+\.attn_(q|k|qkv)\.\w+", name):
            count = {"q": heads, "k": kv_heads, "qkv": heads + kv_heads}[part[1]]
            values[: count * size] = _permuted(values[: count * size], count, undo=draft.keys[ARCHITECTURE] == "llama")
    return 0


@_plants("rope_pairing")
def one_k_permuted_as_one_head(draft: Draft) -> int | None:
    return _changed(draft, draft.pick(r"blk\.\d+\.attn_k\.weight"), lambda rows: _permuted(rows, 1))


@_plants("rope_base")
def another_base(draft: Draft) -> int:
    draft.set("rope.freq_base", 3e4 if draft.get("rope.freq_base") == 1e4 else None)
    return _first_global_block(draft)


@_plants("rope_base")
def another_local_base(draft: Draft) -> int | None:
    if not draft.get("rope.freq_base_swa"):
        return None
    draft.set("rope.freq_base_swa", draft.get("rope.freq_base"))
    return 0


@_plants("rope_scaling")
def other_factors(draft: Draft) -> int:
    tensors = draft.tensors
    if "rope_factors_long.weight" in tensors:
        tensors["rope_factors_long.weight"] = tensors["rope_factors_short.weight"]
    elif tensors.pop("rope_freqs.weight", None) is None:
        draft.set("rope.scaling.factor", 3.0)
    return _first_global_block(draft)


@_plants("rope_scaling")
def another_magnitude(draft: Draft) -> int:
    draft.set("rope.scaling.attn_factor", 1.05)
    return _first_global_block(draft)


@_plants("rotary_dim")
def another_rotated_part(draft: Draft) -> int:
    whole, rotated = draft.get("attention.key_length"), draft.get("rope.dimension_count")
    draft.set("rope.dimension_count", size := whole if rotated < whole else whole // 2)
    for name in [name for name in draft.tensors if name.startswith("rope_")]:
        draft.tensors[name] = np.resize(draft.tensors[name], size // 2)
    return 0


@_plants("norm_epsilon")
def another_epsilon(draft: Draft) -> int:
    key = "attention.layer_norm_rms_epsilon"
    draft.set(key, 1e-6 if draft.get(key) > 2e-6 else 1e-5)
    return 0


@_plants("norm_offset")
def one_added_or_lost(draft: Draft) -> int:
    offset = draft.random.choice([1, -1])
    draft.tensors |= {name: values + offset for name, values in draft.tensors.items() if name.endswith("norm.weight")}
    return 0


@_plants("attention_scale")
def a_source_with_another_scale(draft: Draft) -> int | None:
    if not draft.keys[ARCHITECTURE].startswith("gemma"):
        return None
    draft.edit_source("config.json", query_pre_attn_scalar=draft.get("attention.key_length") // 2)
    draft.blame = "engine"
    return 0


@_plants("attention_scale")
def another_scale(draft: Draft) -> int | None:
    if not draft.keys[ARCHITECTURE].startswith("gemma"):
        return None
    draft.set("attention.scale", 0.11)
    return 0


@_plants("metadata")
def a_key_that_nothing_reads(draft: Draft) -> int | None:
    """Only Gemma has these settings, in llama.cpp and in transformers alike."""
    if draft.keys[ARCHITECTURE].startswith("gemma"):
        return None
    draft.set(*draft.random.choice([("attention.scale", 0.11), ("final_logit_softcapping", 30.0)]))
    draft.is_warning = True
    return NOWHERE


@_plants("metadata")
def an_array_for_more_blocks(draft: Draft) -> int:
    key = draft.random.choice(["attention.head_count_kv", "feed_forward_length"])
    draft.set(key, [draft.get(key)] * (draft.get("block_count") + 1))
    return NOWHERE


@_plants("metadata")
def a_counted_block_that_is_absent(draft: Draft) -> int:
    draft.set("block_count", draft.get("block_count") + 1)
    return NOWHERE


@_plants("context_length")
def a_shorter_context(draft: Draft) -> int | None:
    if draft.get("rope.scaling.type") == "longrope":
        return None
    draft.set("context_length", CONTEXT // 2)
    draft.is_warning = True
    return NOWHERE


@_plants("pooling")
def pooling_lost_or_changed(draft: Draft) -> int:
    draft.write_to_source("modules.json", [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}])
    draft.write_to_source("1_Pooling/config.json", {"pooling_mode_lasttoken": True})
    if draft.random.random() < 1 / 2:
        draft.set("pooling_type", int(PoolingType.MEAN))
    return NOWHERE


@_plants("block_layout")
def neighbours_packed_into_one_byte(draft: Draft) -> int | None:
    """ggml puts a block's first half into the low bits of its bytes, and its second half into the high ones."""
    draft.needs_quantizing = True
    return _changed(draft, draft.pick(_MATRIX), lambda each: each.reshape(-1, 16, 2).swapaxes(1, 2).reshape(each.shape))


@_plants("causal_mask")
def no_mask(draft: Draft) -> int:
    draft.set("attention.causal", False)
    return 0


@_plants("sliding_window")
def another_window(draft: Draft) -> int:
    """Where there was none, one that only the longest prompt reaches."""
    draft.set("attention.sliding_window", (draft.get("attention.sliding_window") or CONTEXT - 2) + 1)
    return 0


@_plants("softcap")
def another_cap(draft: Draft) -> int | None:
    if not draft.keys[ARCHITECTURE].startswith("gemma"):
        return None
    in_block = bool(draft.get("attn_logit_softcapping"))
    draft.set("attn_logit_softcapping" if in_block else "final_logit_softcapping", None if in_block else 30.0)
    return 0 if in_block else NOWHERE


@_plants("activation")
def a_source_with_erf_gelu(draft: Draft) -> int:
    is_gemma = draft.keys[ARCHITECTURE].startswith("gemma")
    draft.edit_source("config.json", **{"hidden_activation" if is_gemma else "hidden_act": "gelu"})
    draft.blame = "engine"
    return 0


@_plants("output_head")
def another_head(draft: Draft) -> int:
    if draft.tensors.pop("output.weight", None) is None:
        draft.tensors["output.weight"] = draft.tensors["token_embd.weight"][::-1]
    return NOWHERE


@_plants("expert_order")
def experts_in_text_order(draft: Draft) -> int | None:
    names = [name for name in draft.tensors if "_exps" in name]
    draft.tensors |= {name: draft.tensors[name][sorted(range(draft.get("expert_count")), key=str)] for name in names}
    return 0 if names else None


@_plants("router")
def another_routing(draft: Draft) -> int | None:
    if not draft.get("expert_count"):
        return None
    changes = [("expert_used_count", 1), *[("expert_weights_norm", False)] * (draft.keys[ARCHITECTURE] == "qwen3moe")]
    draft.set(*draft.random.choice(changes))
    return 0


@_plants("transposed")
def a_square_matrix_transposed(draft: Draft) -> int | None:
    name = draft.pick(_MATRIX, lambda values: values.shape[-1] == values.shape[-2])
    return _changed(draft, name, lambda values: values.swapaxes(-1, -2))


@_plants("tensor_swapped")
def two_tensors_exchanged(draft: Draft) -> int | None:
    first = draft.pick(_MATRIX + r"|blk\.\d+\.(attn|ffn)_norm\.weight") or ""
    ours = draft.tensors[first]
    second = draft.pick(r"blk\..*\.weight", lambda values: values.shape == ours.shape and values is not ours) or ""
    draft.tensors[first], draft.tensors[second] = draft.tensors[second], ours
    return min(_block(first), _block(second))


@_plants("tensor_scaled")
def a_tensor_scaled(draft: Draft) -> int | None:
    factor = draft.random.choice([0.5, 1.2, 8])
    return _changed(draft, draft.pick(_MATRIX + r"|token_embd\.weight"), lambda values: values * factor)


@_plants("tensor_missing")
def biases_or_a_norm_dropped(draft: Draft) -> int | None:
    names = [name for name in draft.tensors if name.endswith(".bias")] or [draft.pick(r"blk\..*norm\.weight") or ""]
    for name in names:
        del draft.tensors[name]
    return _block(names[0])


@_plants("tensor_corrupt")
def some_rows_damaged(draft: Draft) -> int | None:
    def damage(values: Array) -> Array:
        rows = values.reshape(-1, values.shape[-1])
        rows[draft.random.sample(range(len(rows)), 2)] *= -1
        return values

    return _changed(draft, draft.pick(_MATRIX), damage)


@_plants("tensor_corrupt")
def an_unused_embedding_row_damaged(draft: Draft) -> int:
    draft.tensors["token_embd.weight"][VOCABULARY - 1] = 0
    return NOWHERE


@_plants("nonfinite")
def a_nan_in_a_block(draft: Draft) -> int:
    draft.spoiled.append(draft.pick(_MATRIX + r"|token_embd\.weight") or "")
    return _block(draft.spoiled[-1])


@_plants("pretokenizer")
def another_splitting(draft: Draft) -> int:
    if draft.get("tokenizer.ggml.merges"):
        draft.set("tokenizer.ggml.pre", draft.random.choice([None, "llama-bpe", "gpt-2", "qwen2"]))
    else:
        draft.set("tokenizer.ggml.add_space_prefix", False)
    return NOWHERE


def _retyped(draft: Draft, kind: TokenType, text: str) -> int:
    tokens, types = (list(draft.get(f"tokenizer.ggml.{key}")) for key in ("tokens", "token_type"))
    token = tokens.index(SPARE_CONTROL)
    tokens[token], types[token] = text.format(token), int(kind)
    draft.set("tokenizer.ggml.tokens", tokens)
    draft.set("tokenizer.ggml.token_type", types)
    return NOWHERE


@_plants("special_token")
def a_control_token_typed_as_normal(draft: Draft) -> int:
    return _retyped(draft, TokenType.NORMAL, SPARE_CONTROL)


@_plants("vocabulary")
def an_added_token_replaced_by_padding(draft: Draft) -> int:
    return _retyped(draft, TokenType.UNUSED, "[PAD{}]")


@_plants("vocabulary")
def a_merge_lost(draft: Draft) -> int:
    if merges := list(draft.get("tokenizer.ggml.merges") or ()):
        merges.pop(draft.random.randrange(len(merges)))
        draft.set("tokenizer.ggml.merges", merges)
    else:
        draft.set("tokenizer.ggml.scores", [-1000.0] * VOCABULARY)
    return NOWHERE


@_plants("normalization")
def a_source_that_normalizes(draft: Draft) -> int | None:
    if not draft.get("tokenizer.ggml.merges"):
        return None
    draft.edit_source("tokenizer.json", normalizer={"type": draft.random.choice(["NFC", "NFKC", "Lowercase"])})
    draft.blame, draft.is_warning = "engine", True
    return NOWHERE


@_plants("bos")
def bos_added_or_lost(draft: Draft) -> int:
    draft.set("tokenizer.ggml.add_bos_token", not draft.get("tokenizer.ggml.add_bos_token"))
    return NOWHERE


@_plants("bos")
def bos_in_the_template_too(draft: Draft) -> int:
    draft.set("tokenizer.chat_template", "{{ bos_token }}" + draft.get("tokenizer.chat_template"))
    return NOWHERE


@_plants("eos")
def another_end_of_turn(draft: Draft) -> int:
    draft.set("tokenizer.ggml.eos_token_id", draft.get("tokenizer.ggml.tokens").index(SPARE_CONTROL))
    return NOWHERE


@_plants("eos")
def a_second_stop_token_lost(draft: Draft) -> int:
    stops = [draft.get("tokenizer.ggml.tokens").index(text) for text in (END_OF_TURN, SPARE_CONTROL)]
    draft.write_to_source("generation_config.json", {"eos_token_id": stops})
    return NOWHERE


@_plants("chat_template")
def a_part_of_the_template_lost(draft: Draft) -> int:
    part = draft.random.choice(
        [
            "{% if tools %}{{ tools | tojson }}{% endif %}",
            "{% for m in messages if m.tool_calls %}{{ m.tool_calls[0].function.name }}{% endfor %}",
            "{% for m in messages if m.reasoning_content %}{{ m.reasoning_content }}{% endfor %}",
            "{% if enable_thinking is false %}/no_think{% endif %}",
        ]
    )
    draft.edit_source("tokenizer_config.json", chat_template=part + draft.get("tokenizer.chat_template"))
    return NOWHERE


@_plants("chat_template")
def a_newline_lost(draft: Draft) -> int:
    draft.set("tokenizer.chat_template", draft.get("tokenizer.chat_template").replace("<|im_end|>\n", "<|im_end|>"))
    return NOWHERE


@_plants("unknown")
def a_tensor_of_another_model(draft: Draft) -> int | None:
    noise = np.random.default_rng(draft.random.getrandbits(32))
    return _changed(draft, draft.pick(_MATRIX), lambda values: noise.normal(0, values.std(), values.shape))
