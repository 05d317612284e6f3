"""The places of the weights that many families name as Llama does."""

from collections.abc import Mapping

from logitproof.families.tensor_map import Place, transformed
from logitproof.families.transforms import PairNeighbours

Places = Mapping[str, tuple[str | Place, str | Place]]
"""Each role has a place in a checkpoint and one in a GGUF. A name alone stands for a plain place."""

OUTSIDE: Places = {
    "embed": ("model.embed_tokens", "token_embd"),
    "final_norm": ("model.norm", "output_norm"),
    "logits": ("lm_head", "output"),
}
ROUTER = Place("ffn_gate_inp", float32=True)
NORMS: Places = {"attn_norm": ("input_layernorm", "attn_norm"), "ffn_norm": ("post_attention_layernorm", "ffn_norm")}
# llama.cpp also takes the three in one tensor.
QKV: Places = {role: (f"self_attn.{role}_proj", Place(f"attn_{role}", otherwise=Place("attn_qkv"))) for role in "qkv"}
ATTENTION: Places = {**QKV, "attn_out": ("self_attn.o_proj", "attn_output")}
HEAD_NORMS: Places = {"q_norm": ("self_attn.q_norm", "attn_q_norm"), "k_norm": ("self_attn.k_norm", "attn_k_norm")}
FFN: Places = {
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "ffn_out": ("mlp.down_proj", "ffn_down"),
}
LLAMA_BLOCK: Places = {**NORMS, **ATTENTION, **FFN}
POST_NORMS: Places = {
    "attn_proj": ("self_attn.o_proj", "attn_output"),
    "attn_out": ("post_attention_layernorm", "post_attention_norm"),
    "ffn_proj": ("mlp.down_proj", "ffn_down"),
    "ffn_out": ("post_feedforward_layernorm", "post_ffw_norm"),
}
# Despite its name, this norm is the FFN's first step.
LATER_NORMS: Places = {**NORMS, "ffn_norm": ("post_attention_layernorm", "post_attention_norm")}
PREDICTION: Places = {
    "next_token_norm": ("enorm", "nextn.enorm"),
    "next_stream_norm": ("hnorm", "nextn.hnorm"),
    "next_input": ("eh_proj", "nextn.eh_proj"),
    "next_embed": ("embed_tokens", "nextn.embed_tokens"),
    "next_final_norm": ("shared_head.norm", "nextn.shared_head_norm"),
    "next_logits": ("shared_head.head", "nextn.shared_head_head"),
}
"""A block that predicts further tokens has these besides an ordinary block's weights."""


def expert_places(
    output: str,
    module: str = "mlp",
    matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
    held: str = "",
    bias: str = "gate.e_score_correction_bias",
    *,
    either_way: bool = False,
) -> Places:
    """transformers holds the experts fused, and saves them either that way or one by one.

    `held` is the module in which it holds them, where it saves them under another.
    """
    held = held or module
    names = ("gate_up_proj", "gate_up_proj", "down_proj")
    fused = [Place(f"{held}.experts.{name}", either_way=either_way, suffix=False) for name in names]
    gate, up, down = (Place(f"{module}.experts.{{}}.{x}", otherwise=y) for x, y in zip(matrices, fused, strict=True))
    return {
        "router": (Place(f"{module}.gate", otherwise=Place(f"{held}.gate")), ROUTER),
        "routing": (Place(f"{module}.{bias}", suffix=False), "exp_probs_b"),
        "gate": (gate, Place("ffn_gate_exps", otherwise=Place("ffn_gate_up_exps"))),
        "up": (up, Place("ffn_up_exps", otherwise=Place("ffn_gate_up_exps"))),
        output: (down, "ffn_down_exps"),
    }


def shared_expert_places(module: str, output: str = "shared_out") -> Places:
    matrices = {"shared_gate": "gate", "shared_up": "up", output: "down"}
    return {role: (f"{module}.{name}_proj", f"ffn_{name}_shexp") for role, name in matrices.items()}


def with_paired_neighbours(places: Places, heads: int, kv_heads: int) -> Places:
    """Reorders GGUF's Q and K for a RoPE that rotates neighbours, where the source rotates a head's two halves."""
    counts = {"q": heads, "k": kv_heads}
    return {
        role: (source, transformed(stored, PairNeighbours(counts[role])) if role in counts else stored)
        for role, (source, stored) in places.items()
    }
