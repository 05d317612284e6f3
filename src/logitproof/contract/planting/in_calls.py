"""Faults that show only in cached decoding, at late positions or in quantized weights, planted in transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from logitproof.contract.planting.bench import TOKENS, Bench, EnginePlanter
from logitproof.contract.planting.registry import Planters
from logitproof.formats.tensor_types import block_size

plants = Planters[EnginePlanter]()


def _second_call(bench: Bench, change: Callable[[Tensor, int], Tensor]) -> int | None:
    """`change` takes the mask and the second call's first token, and gives that call's rows of the mask."""
    edge = bench.random.randint(TOKENS // 2, TOKENS - 8)
    if bench.random.random() < 1 / 2:
        bench.declared["chunks"] = f"{edge},{TOKENS - edge}"

    def masked(key: Tensor, value: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return key, value, torch.cat([mask[..., :edge, :], change(mask, edge)], dim=-2)

    return bench.attention(masked, bench.layers("scores", lambda op: op.causal and not op.window))


@plants("causal_mask")
def the_second_calls_mask_not_offset(bench: Bench) -> int | None:
    # transformers puts an indexer's selection into the mask, and moving that too would be another fault.
    if bench.layers("scores", lambda op: op.selected):
        return None
    return _second_call(bench, lambda mask, edge: mask[..., : TOKENS - edge, :])


@plants("cache_state")
def the_first_calls_keys_lost(bench: Bench) -> int | None:
    return _second_call(
        bench, lambda mask, edge: mask[..., edge:, :].masked_fill(torch.arange(TOKENS) < edge, mask.min())
    )


@plants("kv_swap")
def keys_read_as_values(bench: Bench) -> int | None:
    # Gemma 4's global blocks may make their values from the keys anyway.
    layers = [] if bench.layers("latent") or bench.layers("v_norm") else bench.layers("scores")
    return bench.attention(lambda key, value, mask: (key, key, mask), layers)


@plants("rope_precision")
def angles_in_bfloat16(bench: Bench) -> int | None:
    rotary = getattr(bench.engine.decoder, "rotary_emb", None)
    if not (bench.rotates_like_llama and hasattr(rotary, "inv_freq")):
        return None

    def tables(module: Any, _: Any, sound: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        angles = torch.outer(torch.arange(TOKENS).bfloat16(), module.inv_freq.bfloat16()).float().repeat(1, 2)
        return tuple(
            (each * module.attention_scaling)[None].to(sound[0].dtype) for each in (angles.cos(), angles.sin())
        )

    bench.engine.decoder.rotary_emb.register_forward_hook(tables)
    return bench.rotated_layers[0]


@plants("block_layout")
def nibbles_taken_for_neighbours(bench: Bench) -> int | None:
    """Misreads each quantized matrix of the blocks. GGUF's order of Qwen3.5's columns would make it another fault."""
    weights = bench.file.weights.lazy
    if bench.layers("context_in_turns") or bench.layers("routing") or bench.layers("latent"):
        return None
    layer = bench.random.randrange(bench.graph.layers)
    types = {weights[name].stored.type for step in bench.graph.by_stage[layer] for name in step.weights} - {"F32"}
    matrices = [each.weight for each in bench.block(layer).modules() if isinstance(each, torch.nn.Linear)]
    if len(types) != 1 or block_size(types.pop()) != 32 or not matrices:
        return None
    for values in matrices:
        values.copy_(values.unflatten(1, (-1, 2, 16)).transpose(2, 3).flatten(1))
    return layer
