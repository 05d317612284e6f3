"""Faults planted in transformers, so that the reference which must name them had no part in making them."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from random import Random
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor

from logitproof.contract.planting.in_files import NOWHERE
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.engines.transformers_loading import fill
from logitproof.families.decoder.settings import Decoder
from logitproof.model.model import NativeModel


@dataclass
class Bench:
    """transformers with the source's config and the GGUF's weights. Change `config` before touching `engine`."""

    source: NativeModel
    file: NativeModel
    random: Random
    patches: ExitStack = field(default_factory=ExitStack)

    @cached_property
    def config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self.source.path)

    @cached_property
    def engine(self) -> TransformersBackend:
        engine = TransformersBackend(self.source, self.config)
        fill(engine.network.requires_grad_(False), self.file)
        return engine

    @property
    def settings(self) -> Decoder:
        assert isinstance(self.source.settings, Decoder)
        return self.source.settings

    @property
    def rope(self) -> tuple[dict[str, Any], int]:
        """The settings of the blocks without a window, and the first such block."""
        nested = self.config.rope_parameters.get("full_attention")
        return (nested, self.config.layer_types.index("full_attention")) if nested else (self.config.rope_parameters, 0)

    def blocks(self) -> tuple[list[Any], int]:
        """All of them or one, and the number of the first."""
        blocks = list(self.engine.decoder.layers)
        only = self.random.choice([None, self.random.randrange(len(blocks))])
        return (blocks, 0) if only is None else ([blocks[only]], only)

    def matrix(self, test: Callable[[str, Tensor], bool] = lambda *_: True) -> tuple[Tensor, int] | None:
        found = [
            (values, int(name.split(".")[1]))
            for name, values in self.engine.decoder.named_parameters()
            if name.startswith("layers.") and name.endswith("proj.weight") and test(name, values)
        ]
        return self.random.choice(found) if found else None

    def wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        """Replaces a function of the family's module. `wrapper` takes the original first."""
        module = sys.modules[type(self.engine.decoder).__module__]
        original = getattr(module, name)
        self.patches.enter_context(
            patch.object(module, name, lambda *args, **options: wrapper(original, *args, **options))
        )

    def attention(self, change: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]) -> int:
        """Changes the keys, values and mask on their way into attention."""
        blocks, first = self.blocks()

        def attend(original: Any, module: Any, query: Tensor, *inputs: Tensor, **options: Any) -> Any:
            chosen = any(module is block.self_attn for block in blocks)
            key, value, mask = change(*inputs) if chosen else inputs
            with patch.object(module, "num_key_value_groups", query.shape[1] // key.shape[1]):
                return original(module, query, key, value, mask, **options)

        self.wrap("eager_attention_forward", attend)
        return first


EnginePlanter = Callable[[Bench], int | None]
"""Returns the first block affected, or None where the family cannot have the fault."""
PLANTERS: list[tuple[str, EnginePlanter]] = []


def _plants(cause: str) -> Callable[[EnginePlanter], EnginePlanter]:
    def register(planter: EnginePlanter) -> EnginePlanter:
        PLANTERS.append((cause, planter))
        return planter

    return register


def _changed(picked: tuple[Tensor, int] | None, change: Callable[[Tensor], Tensor]) -> int | None:
    if picked:
        picked[0].copy_(change(picked[0].clone()))
    return picked[1] if picked else None


@_plants("rope_pairing")
def neighbours_rotated(bench: Bench) -> int:
    def rotate(original: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        order = torch.arange(q.shape[-1])
        order[: cos.shape[-1]] = torch.arange(cos.shape[-1]).view(-1, 2).T.flatten()
        return tuple(each[..., order.argsort()] for each in original(q[..., order], k[..., order], cos, sin))

    bench.wrap("apply_rotary_pos_emb", rotate)
    return 0


@_plants("rope_pairing")
def rows_left_in_gguf_order(bench: Bench) -> int:
    (blocks, first), settings = bench.blocks(), bench.settings
    counts = {"q_proj": settings.heads, "k_proj": settings.kv_heads, "qkv_proj": settings.heads + settings.kv_heads}
    for block in blocks:
        for name, values in block.self_attn.named_parameters():
            if heads := counts.get(name.partition(".")[0]):
                order = torch.arange(heads * settings.head_size).view(heads, 2, -1).transpose(1, 2).flatten()
                values[: len(order)] = values[order]
    return first


@_plants("rope_base")
def another_base(bench: Bench) -> int:
    rope, first = bench.rope
    rope["rope_theta"] *= bench.random.choice([0.1, 0.37, 2, 10])
    return first


@_plants("rope_base")
def another_local_base(bench: Bench) -> int | None:
    if local := bench.config.rope_parameters.get("sliding_attention"):
        local["rope_theta"] = 1e6
    return 0 if local else None


@_plants("rope_scaling")
def scaling_dropped_or_added(bench: Bench) -> int:
    rope, first = bench.rope
    if rope["rope_type"] == "longrope":
        rope["long_factor"] = rope["short_factor"]
    else:
        rope |= {"rope_type": "linear", "factor": 2.0} if rope["rope_type"] == "default" else {"rope_type": "default"}
    return first


@_plants("rope_scaling")
def another_factor(bench: Bench) -> int | None:
    rope, first = bench.rope
    if "factor" not in rope:
        return None
    rope["factor"] *= bench.random.choice([0.75, 1.5, 4])
    return first


@_plants("rotary_dim")
def the_whole_head_rotated(bench: Bench) -> int | None:
    rope, _ = bench.rope
    if rope.get("partial_rotary_factor", 1) == 1:
        return None
    bench.config.partial_rotary_factor = rope["partial_rotary_factor"] = 1.0
    rope |= {table: rope[table] + rope[table][-1:] * len(rope[table]) for table in ("short_factor", "long_factor")}
    return 0


@_plants("position_offset")
def queries_one_late(bench: Bench) -> int:
    def rotate(original: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        late, magnitude = original(q, k, cos, sin), cos[0, 0, 0]
        return original(late[0], k, cos[:, 1:2] / magnitude, sin[:, 1:2] / magnitude)[0], late[1]

    bench.wrap("apply_rotary_pos_emb", rotate)
    return 0


@_plants("position_offset")
def positions_restart(bench: Bench) -> int:
    chunk = bench.random.randint(6, 24)

    def restart(_: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        positions = options.pop("position_ids") if "position_ids" in options else inputs[1]
        return (inputs[0], positions % chunk, *inputs[2:]), options

    bench.engine.decoder.rotary_emb.register_forward_pre_hook(restart, with_kwargs=True)
    return 0


@_plants("norm_epsilon")
def another_epsilon(bench: Bench) -> int:
    bench.config.rms_norm_eps = bench.random.choice([1e-6 if bench.config.rms_norm_eps > 2e-6 else 1e-5, 3e-4])
    return 0


@_plants("norm_offset")
def one_added_to_every_gain(bench: Bench) -> int:
    for name, values in bench.engine.decoder.named_parameters():
        if "norm" in name:
            values += 1
    return 0


@_plants("attention_scale")
def another_scale(bench: Bench) -> int:
    (blocks, first), factor = bench.blocks(), bench.random.choice([2**0.5, 0.9, 0.5])
    for block in blocks:
        block.self_attn.scaling *= factor
    return first


@_plants("causal_mask")
def no_mask(bench: Bench) -> int:
    return bench.attention(lambda key, value, mask: (key, value, torch.zeros_like(mask)))


@_plants("sliding_window")
def another_window(bench: Bench) -> int:
    if size := bench.settings.window:
        bench.config.sliding_window = bench.random.choice([size + 1, size - 1, 10**6])
        return 0
    size = bench.random.randint(4, 24)
    return bench.attention(
        lambda key, value, mask: (key, value, mask.masked_fill(torch.ones_like(mask).tril(-size) > 0, mask.min()))
    )


@_plants("gqa_mapping")
def heads_taken_in_turn(bench: Bench) -> int:
    turns = torch.arange(bench.settings.heads) % bench.settings.kv_heads
    return bench.attention(lambda key, value, mask: (key[:, turns], value[:, turns], mask))


@_plants("kv_swap")
def keys_and_values_exchanged(bench: Bench) -> int:
    return bench.attention(lambda key, value, mask: (value, key, mask))


@_plants("softcap")
def the_scores_cap_lost_or_changed(bench: Bench) -> int | None:
    if not bench.settings.score_cap:
        return None
    bench.config.attn_logit_softcapping = bench.random.choice([None, 7.0, 50.0])
    return 0


@_plants("softcap")
def the_logits_cap_changed(bench: Bench) -> int | None:
    if not hasattr(bench.config, "final_logit_softcapping"):
        return None
    bench.config.final_logit_softcapping = 30.0
    return NOWHERE


@_plants("activation")
def another_activation(bench: Bench) -> int:
    key = "hidden_act" if bench.settings.activation == "silu" else "hidden_activation"
    others = sorted({"silu", "gelu", "gelu_pytorch_tanh"} - {getattr(bench.config, key)})
    setattr(bench.config, key, bench.random.choice(others))
    return 0


@_plants("output_head")
def the_embedding_as_head(bench: Bench) -> int | None:
    bench.engine.network.lm_head.weight = bench.engine.decoder.embed_tokens.weight
    return None if bench.settings.tied_head else NOWHERE


@_plants("expert_order")
def experts_in_text_order(bench: Bench) -> int | None:
    if not bench.settings.experts:
        return None
    blocks, first = bench.blocks()
    for values in (each for block in blocks for each in block.mlp.experts.parameters()):
        values.copy_(values[sorted(range(len(values)), key=str)])
    return first


@_plants("router")
def other_shares(bench: Bench) -> int | None:
    if not bench.settings.experts:
        return None
    (blocks, first), by_sigmoid = bench.blocks(), bench.random.random() < 0.5

    def route(_: Any, __: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, _, chosen = output
        shares = (logits.sigmoid() if by_sigmoid else logits.softmax(dim=1)).gather(1, chosen)
        return logits, shares / shares.sum(dim=1, keepdim=True) if by_sigmoid else shares, chosen

    for block in blocks:
        block.mlp.gate.register_forward_hook(route)
    return first


@_plants("transposed")
def a_square_matrix_transposed(bench: Bench) -> int | None:
    square = bench.matrix(lambda name, values: values.shape[0] == values.shape[1] and "gate_up" not in name)
    return _changed(square, lambda values: values.T)


@_plants("tensor_swapped")
def two_blocks_matrices_exchanged(bench: Bench) -> int:
    first, second = sorted(bench.random.sample(range(bench.settings.layers), 2))
    ours, theirs = (bench.engine.decoder.layers[layer].self_attn.o_proj for layer in (first, second))
    ours.weight, theirs.weight = theirs.weight, ours.weight
    return first


@_plants("tensor_scaled")
def a_matrix_scaled(bench: Bench) -> int | None:
    """Not Q or K, which would be an attention scale, nor one whose result a norm scales back."""
    factor = bench.random.choice([0.5, 1.05, 3])
    if "blk.0.attn_proj" in bench.source.graph:
        bench.engine.decoder.embed_tokens.embed_scale.fill_(1)
        return NOWHERE
    picked = bench.matrix(lambda name, _: name.split(".")[-2] in ("v_proj", "o_proj", "gate_proj", "down_proj"))
    return _changed(picked, lambda values: values * factor)


@_plants("tensor_missing")
def biases_dropped(bench: Bench) -> int | None:
    blocks, first = bench.blocks()
    biases = [values.zero_() for block in blocks for name, values in block.named_parameters() if name.endswith("bias")]
    return first if biases else None


@_plants("tensor_corrupt")
def a_row_damaged(bench: Bench) -> int | None:
    row = torch.tensor([bench.random.randrange(bench.settings.width)])
    return _changed(bench.matrix(lambda name, _: "down" in name), lambda values: values.index_fill(0, row, 0.1))


@_plants("nonfinite")
def a_nan_weight(bench: Bench) -> int | None:
    return _changed(bench.matrix(), lambda values: values.index_fill(0, torch.tensor([3]), torch.nan))


def a_float16_cache(bench: Bench) -> None:
    """Harmful only to a model with very large values, so it is planted apart."""

    def attend(
        original: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
    ) -> Any:
        return original(module, query, key, torch.where(value.half().isinf(), value.half(), value), *rest, **options)

    bench.wrap("eager_attention_forward", attend)
