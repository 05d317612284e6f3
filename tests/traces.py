"""Traces of transformers, as an engine's author would write them."""

from random import Random

import numpy as np

from logitproof.contract.planting.bench import Bench
from logitproof.graph.taps import role_of
from logitproof.model.model import open_model
from tests.tiny import TOKEN_IDS

BLOCKS = ("resid_post", "logits")


def bench_of(source, file=None):
    """Returns transformers with the source's config and the file's weights, open to changes."""
    return Bench(open_model(source), open_model(file or source), Random(0))


def saved(folder, taps, roles=BLOCKS, token_ids=TOKEN_IDS, **declared):
    """Writes the taps of these roles, or all taps for None, and returns the trace's path."""
    kept = {tap: values for tap, values in taps.items() if roles is None or role_of(tap) in roles}
    np.savez(folder / "t.npz", token_ids=token_ids, **kept, **declared)
    return folder / "t.npz"


def causes(result):
    return [(found.blame, found.cause) for found in result.findings]
