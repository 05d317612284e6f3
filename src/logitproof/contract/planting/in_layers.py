"""Faults of the layers that only some families have, planted in transformers."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from logitproof.contract.planting.bench import Bench, EnginePlanter, first
from logitproof.contract.planting.registry import Planters
from logitproof.graph.operators import Add, ClampedGlu
from logitproof.graph.taps import tap_name

plants = Planters[EnginePlanter]()


class _WithoutExp(torch.nn.Parameter):  # type: ignore[misc]
    """Stands in for A_log, so that -exp(A_log) comes out as A_log itself."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A narrow engine widens A_log first, which must not make a plain tensor of it.
        if function is Tensor.float:
            return args[0]
        with torch._C.DisableTorchFunctionSubclass():
            return -args[0] if function in (torch.exp, Tensor.exp) else function(*args, **(kwargs or {}))


def _mixers(bench: Bench, role: str = "scan") -> dict[int, Any]:
    return {layer: bench.module(layer, "conv_in", parent=True) for layer in bench.some(bench.layers(role))}


@plants("tensor_scaled")
def the_decays_exp_lost(bench: Bench) -> int | None:
    for mixer in (mixers := _mixers(bench)).values():
        mixer.A_log = _WithoutExp(mixer.A_log.data, requires_grad=False)
    return first(list(mixers))


@plants("tensor_scaled")
def the_decays_exp_taken_twice(bench: Bench) -> int | None:
    for mixer in (mixers := _mixers(bench)).values():
        mixer.A_log.exp_().neg_()
    return first(list(mixers))


@plants("gqa_mapping")
def value_heads_left_in_gguf_order(bench: Bench) -> int | None:
    def in_turns(values: Tensor) -> Tensor:
        return values.unflatten(0, (key_heads, per_key, -1)).transpose(0, 1).flatten(0, 2)

    for mixer in (mixers := _mixers(bench, "context_in_turns")).values():
        key_heads, per_key = mixer.num_k_heads, mixer.num_v_heads // mixer.num_k_heads
        by_head = [mixer.in_proj_z.weight, mixer.in_proj_a.weight, mixer.in_proj_b.weight, mixer.A_log, mixer.dt_bias]
        values = [each.weight[-mixer.value_dim :] for each in (mixer.in_proj_qkv, mixer.conv1d)]
        for each in (*by_head, *values, mixer.out_proj.weight.T):
            each.copy_(in_turns(each.clone()))
    return first(list(mixers))


@plants("transposed")
def the_kernel_reversed(bench: Bench) -> int | None:
    for layer in (layers := bench.some(bench.layers("conv"))):
        kernel = bench.module(layer, "conv").weight
        kernel.copy_(kernel.flip(-1))
    return first(layers)


@plants("transposed")
def the_latent_split_not_transposed(bench: Bench) -> int | None:
    for layer in (layers := bench.some(bench.layers("latent"))):
        heads = bench.module(layer, "context.head0").weight.unflatten(0, (bench.config.num_attention_heads, -1))
        keys = heads[:, : bench.config.qk_nope_head_dim]
        keys.copy_(keys.clone().reshape(keys.mT.shape).mT)
    return first(layers)


@plants("tensor_missing")
def sinks_lost(bench: Bench) -> int | None:
    attending = {layer: bench.module(layer, "q", parent=True) for layer in bench.layers("q")}
    for layer in (layers := bench.some([layer for layer, each in attending.items() if hasattr(each, "sinks")])):
        attending[layer].sinks.fill_(-1e30)
    return first(layers)


@plants("cache_state")
def shared_keys_made_again(bench: Bench) -> int | None:
    with_own_keys = bench.graph.layers - getattr(bench.config, "num_kv_shared_layers", 0)
    for layer in (layers := bench.some(list(range(with_own_keys, bench.graph.layers)))):
        kinds = bench.config.layer_types
        last_alike = max(each for each in range(with_own_keys) if kinds[each] == kinds[layer])
        own, lender = (bench.module(each, "q", parent=True) for each in (layer, last_alike))
        own.is_kv_shared_layer = False
        for name in ("k_proj", "k_norm", "v_proj", "v_norm"):
            setattr(own, name, deepcopy(getattr(lender, name)))
    return first(layers)


@plants("router")
def the_routers_bias_lost(bench: Bench) -> int | None:
    biased = [layer for layer in bench.layers("routing") if bench.graph[tap_name(layer, "routing")].weights]
    for layer in (layers := bench.some(biased)):
        for name, values in bench.block(layer).named_buffers():
            if name.endswith(("correction_bias", "expert_bias")):
                values.zero_()
    return first(layers)


@plants("router")
def the_expert_groups_ignored(bench: Bench) -> int | None:
    for layer in (layers := bench.some(bench.layers("routing", lambda op: op.groups > 1))):
        router = bench.module(layer, "router")
        router.topk_group = router.num_group
    return first(layers)


@plants("router")
def the_routers_scale_lost(bench: Bench) -> int | None:
    for layer in (layers := bench.some(bench.layers("routing", lambda op: op.scale != 1))):
        bench.module(layer, "router").routed_scaling_factor = 1.0
    return first(layers)


@plants("activation")
def the_clamp_lost(bench: Bench) -> int | None:
    for layer in (layers := bench.some(bench.layers("act", lambda op: isinstance(op, ClampedGlu)))):
        for module in (each for each in bench.block(layer).modules() if hasattr(each, "limit")):
            module.limit = torch.inf
    return first(layers)


@plants("tensor_scaled")
def the_residual_multiplier_lost(bench: Bench) -> int | None:
    if layers := bench.layers("resid_post", lambda op: isinstance(op, Add) and op.scale != 1):
        bench.config.residual_multiplier = 1.0
    return first(layers)


@plants("attention_scale")
def the_scales_growth_lost(bench: Bench) -> int | None:
    if layers := bench.layers("scores", lambda op: op.growth):
        bench.config.rope_parameters["llama_4_scaling_beta"] = 0.0
    return first(layers)


@plants("rotary_dim")
def rope_in_a_block_without(bench: Bench) -> int | None:
    if not hasattr(bench.config, "no_rope_layers"):
        return None
    bench.config.no_rope_layers = [1] * bench.graph.layers
    return first(bench.layers("q_rope", lambda op: not op.applied))


@plants("sliding_window")
def the_indexer_ignored(bench: Bench) -> int | None:
    if layers := bench.layers("scores", lambda op: op.selected):
        bench.config.index_topk = bench.config.indexer_budget = bench.graph.context_length
    return first(layers)


@plants("rope_pairing")
def the_indexer_rotated_like_attention(bench: Bench) -> int | None:
    """DeepSeek-V3.2 rotates neighbours in attention, but the two halves in its indexer."""
    if not (bench.layers("latent") and (layers := bench.layers("index_q_rope", lambda op: not op.adjacent))):
        return None
    bench.wrap(
        "apply_rotary_pos_emb", lambda _, *args, **options: bench.code.apply_rotary_pos_emb_interleave(*args, **options)
    )
    return first(layers)


@plants("activation")
def the_delta_net_gated_by_silu(bench: Bench) -> int | None:
    if not hasattr(bench.config, "output_gate_type"):
        return None
    bench.config.output_gate_type = "silu"
    return first(bench.layers("scan"))


@plants("position_offset")
def the_convolution_not_dilated(bench: Bench) -> int | None:
    for layer in (layers := bench.layers("ngram_conv")):
        bench.module(layer, "ngram_conv").dilation = (1,)
    return first(layers)
