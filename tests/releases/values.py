"""What a model computes, in few enough numbers to keep."""

import json

import numpy as np

from logitproof import api

PROMPTS = [np.random.RandomState(length).randint(0, 256, length).tolist() for length in (19, 11, 6)]
COMPONENTS = ["layer", "attn", "head", "ffn", "expert", "blk.0.head.1+blk.1.ffn"]
MEASURES = ("kl", "logit_l2", "flip_rate")


def sketch(values):
    """Four random projections, in which every element counts, and then the root mean square.

    A masked score counts as a fixed number, so that a wrong mask shows too.
    """
    flat = np.where(np.isneginf(values), -1.0, values).astype(np.float64).ravel()
    directions = np.random.RandomState(0).standard_normal((4, flat.size)) / flat.size**0.5
    return [*(directions @ flat).tolist(), float(np.sqrt(np.mean(flat**2)))]


def tap_values(path, backend, taps):
    traced = api.open_model(path).trace(PROMPTS[0], taps=taps, backend=backend)
    return {tap: {"shape": list(traced[tap].shape), "sketch": sketch(traced[tap])} for tap in taps}


def edit_effects(path, backend, taps):
    """The logits with each tap halved, which shows what the rest of the model reads from that tap."""
    model = api.open_model(path)
    return {
        tap: sketch(model.trace(PROMPTS[0], edits={tap: lambda values: values / 2}, backend=backend)["logits"])
        for tap in taps
    }


def sweep_values(path, ablation):
    prompts = path.with_name("ids.jsonl")
    prompts.write_text("".join(json.dumps({"token_ids": ids}) + "\n" for ids in PROMPTS))
    rows = api.ablate(path, components=COMPONENTS, prompts=prompts, ablation=ablation).as_dict()["components"]
    return {row["name"]: [row[measure] for measure in MEASURES] for row in rows}
