"""Writes the trace of a checkpoint in mlx-lm, which takes the prompt in two calls and then token by token.

logitproof conform KIT --type checkpoint --command 'python examples/trace_mlx_lm.py {model} {tokens} {trace}'
"""

# ruff: noqa: E402
import json
import sys
from pathlib import Path

# mlx-lm imports transformers, which would spend seconds on importing PyTorch if it found it.
sys.modules["torch"] = None

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from logitproof import api

UNSUPPORTED = 77

checkpoint, tokens, trace = sys.argv[1:]
try:
    model, _ = load_model(Path(checkpoint))
except Exception as error:
    print(repr(error), file=sys.stderr)
    sys.exit(UNSUPPORTED)
# Smaller faults show in float32, and on a CPU experts run in no other type.
model.set_dtype(mx.float32)

token_ids, cache = json.loads(Path(tokens).read_text()), make_prompt_cache(model)
half = len(token_ids) // 2
chunks = (half, len(token_ids) - half - 3, 1, 1, 1)
api.record(model, token_ids, trace, run=lambda ids: model(ids, cache=cache), chunks=chunks)
