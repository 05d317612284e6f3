"""How a sublayer writes to the residual stream."""

from typing import Literal

from logitproof.graph.builder import Builder, Tap
from logitproof.graph.operators import Norm

SublayerKind = Literal["attn", "ffn"]
"""A block's first sublayer is `attn` even where it mixes the tokens in some other way."""


def project(g: Builder, kind: SublayerKind, x: Tap, post_norm: Norm | None = None) -> Tap:
    """Adds a sublayer's output projection, and the norm after it if there is one."""
    if post_norm is None:
        return g.linear(f"{kind}_out", x, g.extent.width)
    return g.norm(f"{kind}_out", g.linear(f"{kind}_proj", x, g.extent.width), post_norm)


def write(g: Builder, kind: SublayerKind, stream: Tap, output: Tap, scale: float = 1.0, role: str = "") -> Tap:
    """Adds the output to the stream. The new stream's role begins with `resid_`, and a block's last is `resid_post`."""
    return g.add(role or ("resid_mid" if kind == "attn" else "resid_post"), stream, g.part(kind, output), scale)
