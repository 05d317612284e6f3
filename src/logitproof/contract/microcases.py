"""Each operator of both references against scalar arithmetic.

A case sets the operator's inputs through edits and reads its tap, so it runs the very lines that a model runs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from logitproof.contract import scalar
from logitproof.contract.claims import Claims
from logitproof.engines.base import Backend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.torch_backend import TorchBackend
from logitproof.families.decoder import Decoder
from logitproof.formats.stored import Array
from logitproof.model.model import NativeModel
from logitproof.model.subject import Subject

_TOKEN_IDS = [31, 0, 7, 7]


@dataclass(frozen=True)
class _Case:
    operator: str
    inputs: dict[str, Any]
    tap: str
    expected: Any
    cached_tokens: int = 0


def synthetic_operator_microcases(claims: Claims, subject: Subject, scratch: Path) -> None:
    model = subject.model
    backends = {
        "numpy": NumpyBackend(model),
        "numpy float64": NumpyBackend(model, "float64"),
        "torch": TorchBackend(model),
    }
    for case in _cases(model):
        for name, backend in backends.items():
            claims.agree(f"{case.operator} in {name}", {case.tap: np.array(case.expected)}, _run(backend, case))


def _run(backend: Backend, case: _Case) -> dict[str, Array]:
    def given(rows: Any, _: Array) -> Array:
        return np.array(rows, np.float32)

    backend.reset()
    if case.cached_tokens:
        backend.logits([1] * case.cached_tokens, start=0)
    edits = {tap: partial(given, rows) for tap, rows in case.inputs.items()}
    return backend.trace(_TOKEN_IDS, [case.tap], edits, start=case.cached_tokens or None)


def _rows(width: int, salt: int, scales: tuple[float, ...] = (1, 1, 1, 1)) -> scalar.ScalarMatrix:
    """Eighths of both signs, which float32 holds exactly."""
    return [
        [((salt + 5 * token + 7 * column + token * column**2) % 23 - 11) / 8 * scale for column in range(width)]
        for token, scale in enumerate(scales)
    ]


def _cases(model: NativeModel) -> Iterator[_Case]:
    settings = model.settings
    assert isinstance(settings, Decoder)
    size = settings.head_size
    weights = {name: model.weights[name].tolist() for name in model.weights.lazy}
    x, y = _rows(settings.width, 1), _rows(settings.width, 2)
    queries, keys = _rows(settings.heads * size, 3), _rows(settings.kv_heads * size, 4)

    yield _Case("embedding lookup", {}, "embed", scalar.lookup(weights["embed"], _TOKEN_IDS))
    for tap in ("blk.0.q", "blk.0.k"):
        yield _Case(f"matmul to {tap}", {"blk.0.attn_norm": x}, tap, scalar.matmul(x, weights[tap]))
    # Epsilon outweighs the second row, and is all that keeps the last finite.
    sized = _rows(settings.width, 5, (1, 2**-10, 2**12, 0))
    normed = scalar.rms_norm(sized, weights["blk.0.attn_norm"], settings.epsilon)
    yield _Case("RMSNorm", {"embed": sized}, "blk.0.attn_norm", normed)
    for start in (0, settings.context_length - len(queries)):
        turned = scalar.rope(queries, size, settings.rope.base, start)
        yield _Case(f"RoPE from position {start}", {"blk.0.q": queries}, "blk.0.q_rope", turned, start)

    square = {"blk.0.q_rope": queries, "blk.0.k_rope": keys}
    yield _Case("square mask", square, "blk.0.scores", scalar.masked_scores(queries, keys, size))
    all_keys = _rows(settings.kv_heads * size, 6, (1,) * (3 + len(queries)))
    rectangle = {"blk.0.q_rope": queries, "blk.0.cache_k": all_keys}
    yield _Case("rectangular mask", rectangle, "blk.0.scores", scalar.masked_scores(queries, all_keys, size), 3)

    # Rows that overflow or vanish unless the largest score is taken out first.
    scores: scalar.ScalarMatrix = [
        [0, -math.inf, -math.inf, -math.inf],
        [1000, 999, 1000, -math.inf],
        [-1000, -1001, -990, -999],
        [1, 2, 3, 4],
    ]
    shifted = [scores[head:] + scores[:head] for head in range(settings.heads)]
    probs = [scalar.softmax(head) for head in shifted]
    yield _Case("softmax", {"blk.0.scores": shifted}, "blk.0.probs", probs)
    yield _Case(
        "matmul by head", {"blk.0.probs": probs, "blk.0.v": keys}, "blk.0.context", scalar.mix(probs, keys, size)
    )

    gates, ups = _rows(settings.ffn_width, 7, (1, 2**-8, 8, 128)), _rows(settings.ffn_width, 8)
    ones = [[1.0] * settings.ffn_width] * len(gates)
    yield _Case("SiLU", {"blk.0.gate": gates, "blk.0.up": ones}, "blk.0.act", scalar.silu(gates))
    product = scalar.multiply(scalar.silu(gates), ups)
    yield _Case("multiply", {"blk.0.gate": gates, "blk.0.up": ups}, "blk.0.act", product)
    yield _Case("add after attention", {"embed": x, "blk.0.attn_out": y}, "blk.0.resid_mid", scalar.add(x, y))
    yield _Case("add after the FFN", {"blk.0.resid_mid": x, "blk.0.ffn_out": y}, "blk.0.resid_post", scalar.add(x, y))
