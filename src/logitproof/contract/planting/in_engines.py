"""Faults that most families can have, planted in transformers, so that the reference had no part in making them."""

import re
from itertools import combinations
from typing import Any

import torch
import transformers
from torch import Tensor

from logitproof.contract.planting.bench import Bench, EnginePlanter, first
from logitproof.contract.planting.draft import NOWHERE
from logitproof.contract.planting.registry import Planters
from logitproof.families.family import FUNCTIONS
from logitproof.graph.operators import Activate, Columns, Gate, Route, Scores
from logitproof.graph.step import Step
from logitproof.graph.taps import tap_name

_EPSILON_KEYS = ("rms_norm_eps", "norm_eps", "layer_norm_eps", "layer_norm_epsilon")
_ACTIVATIONS = ("act_fn", "act", "activation", "activation_fn", "intermediate_act_fn")
_FFN_OUTPUTS = ("ffn_out", "ffn_proj", "shared_out")
plants = Planters[EnginePlanter]()


@plants("rope_pairing")
def neighbours_rotated(bench: Bench) -> int | None:
    def rotate(original: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        order = torch.arange(q.shape[-1])
        order[: cos.shape[-1]] = torch.arange(cos.shape[-1]).view(-1, 2).T.flatten()
        return tuple(each[..., order.argsort()] for each in original(q[..., order], k[..., order], cos, sin))

    return bench.rotation(rotate)


@plants("rope_pairing")
def rows_left_in_gguf_order(bench: Bench) -> int | None:
    plain = set(bench.layers("scores")) - {*bench.layers("latent"), *bench.layers("attn_gate")}
    changed = []
    for layer in bench.some([layer for layer in bench.rotated_layers if layer in plain]):
        size, widths = bench.graph.ops(Scores)[tap_name(layer, "scores")].head_size, bench.graph.widths
        for name, values in bench.module(layer, "q", parent=True).named_parameters():
            if roles := {"q_proj": "q", "k_proj": "k", "qkv_proj": "qk"}.get(name.partition(".")[0]):
                rows = sum(widths[tap_name(layer, role)] for role in roles)
                values[:rows] = values[torch.arange(rows).view(-1, 2, size // 2).transpose(1, 2).flatten()]
                changed.append(layer)
    return first(changed)


@plants("rope_base")
def another_base(bench: Bench) -> int | None:
    rope, layers = bench.rope()
    if layers:
        rope["rope_theta"] *= bench.random.choice([0.1, 0.37, 2, 10])
    return first(layers)


@plants("rope_base")
def another_local_base(bench: Bench) -> int | None:
    if local := (getattr(bench.config, "rope_parameters", None) or {}).get("sliding_attention"):
        local["rope_theta"] = 1e6
    return 0 if local else None


@plants("rope_scaling")
def scaling_dropped_or_added(bench: Bench) -> int | None:
    rope, layers = bench.rope()
    # Latent attention takes its scale from YaRN too, which would make two faults.
    if not layers or (bench.layers("latent") and rope["rope_type"] == "yarn"):
        return None
    if rope["rope_type"] == "longrope":
        rope["long_factor"] = rope["short_factor"]
    else:
        rope |= {"rope_type": "linear", "factor": 2.0} if rope["rope_type"] == "default" else {"rope_type": "default"}
    return layers[0]


@plants("rope_scaling")
def another_factor(bench: Bench) -> int | None:
    rope, layers = bench.rope()
    if "factor" not in rope or bench.layers("latent"):
        return None
    rope["factor"] *= bench.random.choice([0.75, 1.5, 4])
    return first(layers)


@plants("rotary_dim")
def the_whole_head_rotated(bench: Bench) -> int | None:
    rope, layers = bench.rope()
    if not bench.layers("q_rope", lambda op: op.unrotated and not op.trailing):
        return None
    bench.config.partial_rotary_factor = rope["partial_rotary_factor"] = 1.0
    rope |= {
        key: table + table[-1:] * len(table) for key, table in rope.items() if key in ("short_factor", "long_factor")
    }
    return layers[0]


@plants("position_offset")
def queries_one_late(bench: Bench) -> int | None:
    def rotate(original: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        late, magnitude = original(q, k, cos, sin), cos[0, 0, 0]
        return original(late[0], k, cos[:, 1:2] / magnitude, sin[:, 1:2] / magnitude)[0], late[1]

    return bench.rotation(rotate)


@plants("position_offset")
def positions_restart(bench: Bench) -> int | None:
    chunk = bench.random.randint(6, 24)

    def restart(_: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
        positions = options.pop("position_ids") if "position_ids" in options else inputs[1]
        return (inputs[0], positions % chunk, *inputs[2:]), options

    if not (bench.rotated_layers and bench.layers("scores")):
        return None
    bench.engine.decoder.rotary_emb.register_forward_pre_hook(restart, with_kwargs=True)
    return bench.rotated_layers[0]


@plants("norm_epsilon")
def another_epsilon(bench: Bench) -> int:
    key = next(key for key in _EPSILON_KEYS if hasattr(bench.config, key))
    setattr(bench.config, key, bench.random.choice([1e-6 if getattr(bench.config, key) > 2e-6 else 1e-5, 3e-4]))
    return 0


@plants("norm_offset")
def one_added_to_every_gain(bench: Bench) -> int:
    """Adds 1 to each gain. The GGUFs of Gemma 2, Gemma 3 and Qwen3.5 already have the 1, so they get it twice."""
    for name, values in bench.engine.decoder.named_parameters():
        if re.search(r"(norm|\bln_).*weight", name.lower()) and "linear_attn" not in name:
            values += 1
    return 0


@plants("attention_scale")
def another_scale(bench: Bench) -> int | None:
    layers, factor = bench.some(bench.layers("q")), bench.random.choice([2**0.5, 0.9, 0.5])
    for layer in layers:
        bench.module(layer, "q", parent=True).scaling *= factor
    return first(layers)


@plants("causal_mask")
def no_mask(bench: Bench) -> int | None:
    causal = bench.layers("scores", lambda op: op.causal)
    return bench.attention(lambda key, value, mask: (key, value, torch.zeros_like(mask)), causal)


@plants("sliding_window")
def another_window(bench: Bench) -> int | None:
    if size := bench.graph.window or (bench.layers("rotated_context") and bench.config.sliding_window):
        bench.config.sliding_window = bench.random.choice([size + 1, size - 1, 10**6])
        return 0
    size = bench.random.randint(4, 24)
    return bench.attention(
        lambda key, value, mask: (key, value, mask.masked_fill(torch.ones_like(mask).tril(-size) > 0, mask.min())),
        bench.layers("scores", lambda op: op.causal),
    )


@plants("gqa_mapping")
def heads_taken_in_turn(bench: Bench) -> int | None:
    def in_turn(x: Tensor) -> Tensor:
        return x[:, torch.arange(bench.config.num_attention_heads) % x.shape[1]]

    grouped = bench.layers("scores", lambda op: 0 < max(op.head_map) < len(op.head_map) - 1)
    return bench.attention(lambda key, value, mask: (in_turn(key), in_turn(value), mask), grouped)


@plants("kv_swap")
def keys_and_values_exchanged(bench: Bench) -> int | None:
    layers = [] if bench.layers("latent") else bench.layers("scores")
    return bench.attention(lambda key, value, mask: (value, key, mask), layers)


@plants("softcap")
def the_scores_cap_lost_or_changed(bench: Bench) -> int | None:
    if layers := bench.layers("scores", lambda op: op.cap):
        bench.config.attn_logit_softcapping = bench.random.choice([None, 7.0, 50.0])
    return first(layers)


@plants("softcap")
def the_logits_cap_changed(bench: Bench) -> int | None:
    if not hasattr(bench.config, "final_logit_softcapping"):
        return None
    bench.config.final_logit_softcapping = 30.0
    return NOWHERE


@plants("activation")
def another_activation(bench: Bench) -> int | None:
    usual = {op.function for op in bench.graph.ops(Activate).values() if not isinstance(op, Gate)}
    name = bench.random.choice([name for name in ("gelu", "gelu_pytorch_tanh", "silu") if FUNCTIONS[name] not in usual])
    changed = []
    for layer in range(bench.graph.layers):
        # A recurrent layer has a function of its own.
        for module in (each for each in bench.block(layer).modules() if not hasattr(each, "A_log")):
            for key in (key for key in _ACTIVATIONS if isinstance(getattr(module, key, None), torch.nn.Module)):
                setattr(module, key, transformers.activations.ACT2FN[name])
                changed.append(layer)
    return first(changed)


@plants("output_head")
def the_embedding_as_head(bench: Bench) -> int | None:
    if bench.source.settings.tied_head:
        return None
    network = bench.engine.network
    network.get_output_embeddings().weight = network.get_input_embeddings().weight
    return NOWHERE


@plants("expert_order")
def experts_in_text_order(bench: Bench) -> int | None:
    layers = bench.some(bench.layers("routing"))
    for values in (each for layer in layers for each in bench.module(layer, "up.0", parent=True).parameters()):
        values.copy_(values[sorted(range(len(values)), key=str)])
    return first(layers)


@plants("router")
def other_shares(bench: Bench) -> int | None:
    plain = bench.layers("routing", lambda op: op == Route(used=op.used))
    layers, by_sigmoid = bench.some([] if bench.layers("shares") else plain), bench.random.random() < 0.5

    def route(_: Any, __: Any, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, _, chosen = output
        shares = (logits.sigmoid() if by_sigmoid else logits.softmax(dim=1)).gather(1, chosen)
        return logits, shares / shares.sum(dim=1, keepdim=True) if by_sigmoid else shares, chosen

    for layer in layers:
        bench.module(layer, "router").register_forward_hook(route)
    return first(layers)


@plants("transposed")
def a_square_matrix_transposed(bench: Bench) -> int | None:
    def is_square(step: Step, values: Tensor) -> bool:
        # Where a GGUF moves rows or columns, its transpose is not the checkpoint's.
        return values.shape[0] == values.shape[1] and not isinstance(bench.graph[step.inputs[0]].op, Columns)

    return bench.change_matrix(lambda values: values.T, is_square)


@plants("tensor_swapped")
def two_blocks_matrices_exchanged(bench: Bench) -> int | None:
    role = "attn_proj" if bench.layers("attn_proj") else "attn_out"
    outputs = {layer: bench.module(layer, role) for layer in bench.layers(role)}
    kinds = {layer: (each.weight.shape, tap_name(layer, "scan") in bench.graph) for layer, each in outputs.items()}
    if not (alike := [pair for pair in combinations(outputs, 2) if kinds[pair[0]] == kinds[pair[1]]]):
        return None
    pair = bench.random.choice(alike)
    ours, theirs = (outputs[layer] for layer in pair)
    ours.weight, theirs.weight = theirs.weight, ours.weight
    return pair[0]


@plants("tensor_scaled")
def a_matrix_scaled(bench: Bench) -> int | None:
    """Scales a matrix other than Q or K, which would be an attention scale, or one whose result a norm scales back."""
    factor, embedding = bench.random.choice([0.5, 1.05, 3]), bench.engine.network.get_input_embeddings()
    if hasattr(embedding, "embed_scale"):
        embedding.embed_scale.fill_(1)
        return NOWHERE
    roles = ("gate",) if bench.layers("attn_proj") else ("v", "attn_out", "gate", "ffn_out")
    return bench.change_matrix(lambda values: values * factor, lambda step, _: step.role in roles)


@plants("tensor_missing")
def biases_dropped(bench: Bench) -> int | None:
    biases = {
        layer: [
            values for name, values in bench.block(layer).named_parameters() if re.search("(?<!position_)bias$", name)
        ]
        for layer in range(bench.graph.layers)
    }
    layers = bench.some([layer for layer in biases if biases[layer]])
    for values in (each for layer in layers for each in biases[layer]):
        values.zero_()
    return first(layers)


@plants("tensor_corrupt")
def a_row_damaged(bench: Bench) -> int | None:
    row = torch.tensor([bench.random.randrange(bench.graph.width)])
    return bench.change_matrix(lambda values: values.index_fill(0, row, 0.1), lambda step, _: step.role in _FFN_OUTPUTS)


@plants("zeroed")
def a_matrix_never_loaded(bench: Bench) -> int | None:
    return bench.change_matrix(torch.zeros_like, lambda step, _: step.role in _FFN_OUTPUTS)


@plants("zeroed")
def late_queries_left_unwritten(bench: Bench) -> int | None:
    written = bench.random.randint(6, 16)

    def rotate(original: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        q, k = original(q, k, cos, sin)
        return q.index_fill(2, torch.arange(written, q.shape[2]), 0), k

    return bench.rotation(rotate)


@plants("fused_layout")
def gate_and_up_split_the_other_way(bench: Bench) -> int | None:
    """gpt-oss stores their rows in turn, and the other families that fuse them store halves."""
    changed, alternate = [], bench.config.model_type == "gpt_oss"
    for layer in bench.some(bench.layers("gate")):
        for name, values in bench.block(layer).named_parameters():
            if "gate_up_proj" in name:
                axis = -1 if alternate else -2
                values.copy_(values.index_select(axis, _regrouped(values.shape[axis], alternate)))
                changed.append(layer)
    return first(changed)


def _regrouped(rows: int, alternate: bool) -> Tensor:
    """Returns the order of rows that gives a sound engine what one with the other layout would take."""
    in_turns = torch.arange(rows).view(2, -1).T.flatten()
    return in_turns if alternate else in_turns.argsort()


@plants("nonfinite")
def a_nan_weight(bench: Bench) -> int | None:
    return bench.change_matrix(lambda values: values.index_fill(0, torch.tensor([0]), torch.nan))


def a_float16_cache(bench: Bench) -> None:
    """Rounds the cache. That harms only a model with very large values, so it is planted apart."""
    bench.round_cache(lambda key, value: (key, torch.where(value.half().isinf(), value.half(), value)))
