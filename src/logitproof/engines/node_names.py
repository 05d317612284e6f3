"""llama.cpp's own names for the values that a trace may hold."""

import difflib
import re
from collections.abc import Collection

from logitproof.graph.taps import tap_name

_SAME = {
    **{"l_out": "resid_post", "attn_norm": "attn_norm", "ffn_norm": "ffn_norm"},
    **{"result_norm": "final_norm", "result_output": "logits"},
}
# llama.cpp gives each of these names to several nodes, or to different ones in different architectures.
_LIKELY = {
    **{"embd": "embed", "inp_embd": "embed", "inp_scaled": "embed", "Qcur": "q_rope", "Kcur": "k_rope", "Vcur": "v"},
    **{"kq_soft_max": "probs", "kqv_out": "context", "attn_out": "attn_out", "ffn_inp": "resid_mid"},
    **{"ffn_gate": "gate", "ffn_up": "up", "ffn_swiglu": "act", "ffn_geglu": "act", "ffn_out": "ffn_out"},
    **{"ffn_moe_logits": "router", "ffn_moe_out": "ffn_out", "result_embd_pooled": "pooled"},
}


def accepted(name: str) -> str:
    """Returns the tap for a node's name that can mean only one. Any other name stays as it is."""
    return _translated(name, _SAME) or name


def suggested(name: str, taps: Collection[str]) -> str | None:
    likely = _translated(name, _LIKELY)
    return likely if likely in taps else next(iter(difflib.get_close_matches(name[:100], taps, 1)), None)


def _translated(name: str, roles: dict[str, str]) -> str | None:
    parts = re.fullmatch(r"(\w+)(?:-(\d{1,9}))?", name, re.ASCII)
    return tap_name(int(parts[2]) if parts[2] else None, roles[parts[1]]) if parts and parts[1] in roles else None
