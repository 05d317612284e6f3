"""Writes the trace of a checkpoint in transformers.

logitproof conform KIT --type checkpoint --command 'python examples/trace_transformers.py {model} {tokens} {trace}'
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from logitproof import api

UNSUPPORTED = 77

checkpoint, tokens, trace = sys.argv[1:]
try:
    loader = AutoModel if AutoConfig.from_pretrained(checkpoint).model_type.endswith("bert") else AutoModelForCausalLM
    # Only eager attention applies Gemma 2's cap on the scores.
    model = loader.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager")
except Exception as error:
    print(repr(error), file=sys.stderr)
    sys.exit(UNSUPPORTED)

api.record(model, json.loads(Path(tokens).read_text()), trace)
