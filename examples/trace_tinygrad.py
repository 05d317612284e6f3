"""Writes the trace of a GGUF in tinygrad. It needs nothing of logitproof, and shows how to write one by hand.

logitproof conform KIT --command 'python examples/trace_tinygrad.py {model} {tokens} {trace}'
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
from tinygrad import Tensor, TinyJit, UOp
from tinygrad.llm.model import Transformer

UNSUPPORTED = 77

gguf, tokens, trace = sys.argv[1:]
token_ids = json.loads(Path(tokens).read_text())
# By default tinygrad rounds all weights to float16, which would hide small faults.
os.environ["HALF"] = "0"
try:
    model, _ = Transformer.from_gguf(gguf, max_context=len(token_ids))
except Exception as error:
    print(repr(error), file=sys.stderr)
    sys.exit(UNSUPPORTED)


def forward(ids, start):
    """Returns the embedding, each block's output and the logits."""
    streams = [model.token_embd(ids).float().realize()]
    for block in model.blk:
        # Without a copy, each use of the result would run the block again, and advance a recurrent state.
        streams.append(block(streams[-1], start).clone().realize())
    return *streams, model.output(model.output_norm(streams[-1])).realize()


if model.has_recurrent_block:
    # Its recurrent blocks take one token at a time, and compute in float16.
    step, position = TinyJit(forward), UOp.variable("start", 0, len(token_ids) - 1)
    calls = [[x.numpy() for x in step(Tensor([[token]]), position.bind(at))] for at, token in enumerate(token_ids)]
    values, precision = [np.concatenate(rows, axis=1) for rows in zip(*calls, strict=True)], "float16"
else:
    values, precision = [x.numpy() for x in forward(Tensor([token_ids]), 0)], "float32"

names = ["embed", *(f"blk.{number}.resid_post" for number in range(len(model.blk))), "logits"]
np.savez(trace, token_ids=token_ids, precision=precision, **dict(zip(names, values, strict=True)))
