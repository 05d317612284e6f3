"""Makes transformers round as a bfloat16 engine does, or as ggml does."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from logitproof.contract.planting.bench import Bench
from logitproof.engines.rounding import Precision, product_precision
from logitproof.graph.operators import Product


def as_bfloat16(bench: Bench) -> None:
    """Runs the engine in bfloat16. RoPE's frequencies are buffers, which stay in float32 as they do in real use."""
    kept = getattr(bench.engine.network, "_keep_in_fp32_modules_strict", None) or ()
    for name, parameter in bench.engine.network.named_parameters():
        if parameter.is_floating_point() and not any(each in name for each in kept):
            parameter.data = parameter.data.bfloat16()


def as_ggml(bench: Bench) -> None:
    """Each product's input is rounded to suit the file's weights, and the KV cache is float16."""
    for step in bench.file.graph.steps:
        module = bench.engine.module(step.tap) if isinstance(step.op, Product) and step.weights[0] == step.tap else None
        if isinstance(module, torch.nn.Linear) and "forward" not in vars(module):
            precision = product_precision(bench.file.weights.lazy[step.tap].stored.type)
            module.forward = partial(_product, module.forward, precision)
    bench.round_cache(lambda key, value: (key.half().float(), value.half().float()))


def _product(forward: Any, precision: Precision, x: Tensor) -> Any:
    if not precision.startswith("int8"):
        return forward(x.to(getattr(torch, precision)).float())
    blocks = x.unflatten(-1, (-1, int(precision.removeprefix("int8_block"))))
    step = (blocks.abs().amax(dim=-1, keepdim=True) / 127).clamp(min=1e-30)
    return forward(((blocks / step).round() * step).flatten(-2))


NARROW_ENGINES = {"bfloat16": as_bfloat16, "ggml": as_ggml}
"""Each is keyed by the `precision` that its trace declares."""
