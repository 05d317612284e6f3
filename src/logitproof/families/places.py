"""The places of the weights that many families name as Llama does."""

from logitproof.families.family import Places
from logitproof.families.tensor_map import Place

OUTSIDE: Places = {
    "embed": ("model.embed_tokens", "token_embd"),
    "final_norm": ("model.norm", "output_norm"),
    "logits": ("lm_head", "output"),
}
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


def expert_places(
    output: str, module: str = "mlp", matrices: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> Places:
    """transformers holds the experts fused, and saves them either that way or one by one."""
    fused = [Place(f"mlp.experts.{name}", suffix=False) for name in ("gate_up_proj", "gate_up_proj", "down_proj")]
    gate, up, down = (Place(f"{module}.experts.{{}}.{x}", otherwise=y) for x, y in zip(matrices, fused, strict=True))
    return {
        "router": (Place(f"{module}.gate", otherwise=Place("mlp.gate")), Place("ffn_gate_inp", float32=True)),
        "gate": (gate, Place("ffn_gate_exps", otherwise=Place("ffn_gate_up_exps"))),
        "up": (up, Place("ffn_up_exps", otherwise=Place("ffn_gate_up_exps"))),
        output: (down, "ffn_down_exps"),
    }
