"""The model in scalar arithmetic on Python lists: an oracle that shares no array library with anything it judges."""

import math
from collections.abc import Mapping
from typing import Any

Row = list[float]
ScalarMatrix = list[Row]


def dot(a: Row, b: Row) -> float:
    return math.fsum(x * y for x, y in zip(a, b, strict=True))


def lookup(table: ScalarMatrix, token_ids: list[int]) -> ScalarMatrix:
    return [table[token] for token in token_ids]


def matmul(rows: ScalarMatrix, weight: ScalarMatrix) -> ScalarMatrix:
    return [[dot(row, output) for output in weight] for row in rows]


def add(a: ScalarMatrix, b: ScalarMatrix) -> ScalarMatrix:
    return [[x + y for x, y in zip(*pair, strict=True)] for pair in zip(a, b, strict=True)]


def multiply(a: ScalarMatrix, b: ScalarMatrix) -> ScalarMatrix:
    return [[x * y for x, y in zip(*pair, strict=True)] for pair in zip(a, b, strict=True)]


def silu(rows: ScalarMatrix) -> ScalarMatrix:
    return [[x * (1 + math.tanh(x / 2)) / 2 for x in row] for row in rows]


def rms_norm(rows: ScalarMatrix, gains: Row, epsilon: float) -> ScalarMatrix:
    sizes = [math.sqrt(dot(row, row) / len(row) + epsilon) for row in rows]
    return multiply([[x / size for x in row] for row, size in zip(rows, sizes, strict=True)], [gains] * len(rows))


def softmax(rows: ScalarMatrix) -> ScalarMatrix:
    powers = [[math.exp(x - max(row)) for x in row] for row in rows]
    return [[power / math.fsum(row) for power in row] for row in powers]


def rope(rows: ScalarMatrix, head_size: int, base: float, start: int = 0) -> ScalarMatrix:
    half = head_size // 2
    turned = [list(row) for row in rows]
    for position, row in enumerate(turned, start):
        for head in range(0, len(row), head_size):
            for pair in range(half):
                angle = position / base ** (2 * pair / head_size)
                x, y = row[head + pair], row[head + half + pair]
                row[head + pair] = x * math.cos(angle) - y * math.sin(angle)
                row[head + half + pair] = x * math.sin(angle) + y * math.cos(angle)
    return turned


def masked_scores(queries: ScalarMatrix, keys: ScalarMatrix, head_size: int) -> list[ScalarMatrix]:
    """The queries stand at the last positions of the keys."""
    group, start = len(queries[0]) // len(keys[0]), len(keys) - len(queries)
    return [
        [
            [
                dot(_head(query, head, head_size), _head(key, head // group, head_size)) / math.sqrt(head_size)
                if key_position <= position
                else -math.inf
                for key_position, key in enumerate(keys)
            ]
            for position, query in enumerate(queries, start)
        ]
        for head in range(len(queries[0]) // head_size)
    ]


def mix(probs: list[ScalarMatrix], values: ScalarMatrix, head_size: int) -> ScalarMatrix:
    group = len(probs) * head_size // len(values[0])
    return [
        [
            dot(probs[head][token], [value[head // group * head_size + element] for value in values])
            for head in range(len(probs))
            for element in range(head_size)
        ]
        for token in range(len(probs[0]))
    ]


def forward(
    weights: Mapping[str, Any], token_ids: list[int], layers: int, head_size: int, epsilon: float, base: float
) -> dict[str, Any]:
    stream = lookup(weights["embed"], token_ids)
    taps: dict[str, Any] = {"embed": stream}
    for layer in range(layers):
        prefix = f"blk.{layer}."
        own = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
        block = _block(stream, own, head_size, epsilon, base)
        taps |= {prefix + role: value for role, value in block.items()}
        stream = block["resid_post"]
    taps["final_norm"] = rms_norm(stream, weights["final_norm"], epsilon)
    taps["logits"] = matmul(taps["final_norm"], weights["logits"])
    return taps


def _block(
    stream: ScalarMatrix, weights: Mapping[str, Any], head_size: int, epsilon: float, base: float
) -> dict[str, Any]:
    taps: dict[str, Any] = {"attn_norm": rms_norm(stream, weights["attn_norm"], epsilon)}
    taps |= {role: matmul(taps["attn_norm"], weights[role]) for role in ("q", "k", "v")}
    taps |= {f"{role}_rope": rope(taps[role], head_size, base) for role in ("q", "k")}
    taps["scores"] = masked_scores(taps["q_rope"], taps["k_rope"], head_size)
    taps["probs"] = [softmax(head) for head in taps["scores"]]
    taps["context"] = mix(taps["probs"], taps["v"], head_size)
    taps["attn_out"] = matmul(taps["context"], weights["attn_out"])
    taps["resid_mid"] = add(stream, taps["attn_out"])
    taps["ffn_norm"] = rms_norm(taps["resid_mid"], weights["ffn_norm"], epsilon)
    taps |= {role: matmul(taps["ffn_norm"], weights[role]) for role in ("gate", "up")}
    taps["act"] = multiply(silu(taps["gate"]), taps["up"])
    taps["ffn_out"] = matmul(taps["act"], weights["ffn_out"])
    taps["resid_post"] = add(taps["resid_mid"], taps["ffn_out"])
    return taps


def _head(row: Row, head: int, head_size: int) -> Row:
    return row[head * head_size : (head + 1) * head_size]
