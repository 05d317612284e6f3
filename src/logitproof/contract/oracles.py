"""The references against each other, against scalar arithmetic and against llama.cpp, on the synthetic model."""

from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np

from logitproof.contract import scalar
from logitproof.contract.claims import Claims, Taps
from logitproof.contract.fixtures import converted, full_prompt, variant
from logitproof.contract.microcases import synthetic_operator_microcases
from logitproof.engines.base import Backend
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.torch_backend import TorchBackend
from logitproof.families.decoder import Decoder
from logitproof.graph.taps import role_of
from logitproof.model.subject import Subject
from logitproof.results.logits import greedy
from logitproof.verify.tolerances import step_profile

_NEAR_TIE = 1e-4


def synthetic_layer_taps(claims: Claims, subject: Subject, scratch: Path) -> None:
    model, token_ids = subject.model, full_prompt(subject.model)
    traces = {kind.name: kind(model).trace(token_ids) for kind in (NumpyBackend, TorchBackend)}
    claims.agree("torch against numpy", traces["numpy"], traces["torch"])
    future = [[key > query for key in range(len(token_ids))] for query in range(len(token_ids))]
    for name, trace in traces.items():
        claims.require(len(trace) == 37, f"{name} shows 37 taps")
        for layer in range(model.extent.layers):
            masked = np.isneginf(trace[f"blk.{layer}.scores"]) == future
            claims.require(masked.all(), f"{name} has -inf at exactly the future keys of block {layer}")


def three_way_oracle_independence(claims: Claims, subject: Subject, scratch: Path) -> None:
    synthetic_operator_microcases(claims, subject, scratch)
    model, token_ids = subject.model, full_prompt(subject.model)
    settings = model.settings
    assert isinstance(settings, Decoder)
    weights = {name: model.weights[name].tolist() for name in model.weights.lazy}
    by_hand = scalar.forward(
        weights, token_ids, settings.layers, settings.head_size, settings.epsilon, settings.rope.base
    )
    traces = {"scalar arithmetic": {tap: np.array(rows) for tap, rows in by_hand.items()}}
    with LlamaCppBackend(converted(model, scratch / "model.gguf")) as engine:
        traces |= {each.name: each.trace(token_ids) for each in (NumpyBackend(model), TorchBackend(model), engine)}
    for first, second in combinations(traces, 2):
        claims.agree(f"{second} against {first}", traces[first], traces[second])


def cache_equivalence(claims: Claims, subject: Subject, scratch: Path) -> None:
    token_ids = full_prompt(subject.model)
    for backend in (NumpyBackend(subject.model), LlamaCppBackend(converted(subject.model, scratch / "model.gguf"))):
        with backend:
            whole = backend.trace(token_ids)
            for split in range(1, len(token_ids) + 1):
                label = f"{backend.name}, prefill of {split}"
                backend.reset()
                first = _prefill_and_decode(backend, token_ids, split)
                claims.agree(label, whole, first)
                # Other tokens in between, so that anything a reset leaves behind shows.
                backend.reset()
                backend.logits(token_ids[::-1], start=0)
                backend.reset()
                again = _prefill_and_decode(backend, token_ids, split)
                claims.require(
                    all(np.array_equal(first[tap], again[tap]) for tap in first), f"{label}: same after a reset"
                )
            backend.reset()
            backend.logits(token_ids[:3], start=0)
            for start in (0, 2, 4):
                attempt = partial(backend.logits, token_ids[:1], start=start)
                claims.refused(attempt, f"{backend.name} refuses to start at {start} after 3 tokens")


def _prefill_and_decode(backend: Backend, token_ids: list[int], split: int) -> Taps:
    """Runs a prefill and then one token at a time, and joins the taps into the shapes of one whole pass."""
    taps, total = backend.taps(), len(token_ids)
    pieces = [backend.trace(token_ids[:split], taps, start=0)]
    pieces += [backend.trace([token_ids[start]], taps, start=start) for start in range(split, total)]
    joined = {}
    for tap in taps:
        parts = [piece[tap] for piece in pieces]
        if parts[0].ndim == 3:
            unseen = -np.inf if role_of(tap) == "scores" else 0
            parts = [
                np.pad(part, ((0, 0), (0, 0), (0, total - part.shape[2])), constant_values=unseen) for part in parts
            ]
        joined[tap] = np.concatenate(parts, axis=-2)
    return joined


def near_tie_logits(claims: Claims, subject: Subject, scratch: Path) -> None:
    model, token_ids = subject.model, full_prompt(subject.model)
    trace = NumpyBackend(model, "float64").trace(token_ids)
    hidden, top = trace["final_norm"][-1], 1 + float(np.abs(trace["logits"][-1]).max())
    # The head is tied, so only tokens that are not in the prompt can be changed without changing `hidden`.
    low, *_, high = sorted(set(range(model.extent.vocab_size)) - set(token_ids))
    axis = int(np.abs(hidden).argmax())
    ties = {"exact tie": (0.0, low, high), "near tie, high id ahead": (_NEAR_TIE, high, low)}
    ties["near tie, low id ahead"] = (_NEAR_TIE, low, high)
    for index, (name, (margin, winner, loser)) in enumerate(ties.items()):
        # With one term in each product, no order of summing can break the tie.
        embedding = model.weights["embed"].copy()
        embedding[[winner, loser]] = 0
        embedding[[winner, loser], axis] = np.array([top + margin, top]) / hidden[axis]
        tied = variant(model, scratch / str(index), {"embed": embedding})
        with LlamaCppBackend(converted(tied, scratch / f"{index}.gguf")) as engine:
            for backend in (NumpyBackend(tied), TorchBackend(tied), engine):
                choice, label = greedy(backend.logits(token_ids)[-1]), f"{name} in {backend.name}"
                claims.require({choice.token, choice.runner_up} == {low, high}, f"{label}: the pair is the top two")
                claims.require(choice.token == winner, f"{label}: token {winner} is chosen")
                slack = step_profile("float32").limit if margin else 0
                claims.require(abs(choice.margin - margin) <= slack, f"{label}: the margin is {margin:g}")
