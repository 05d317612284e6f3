"""The catalogue of faults that can be planted in the reference, to see whether one reproduces what an engine did."""

from collections.abc import Iterator

from logitproof.verify.diagnosis.catalogue import (
    attention,
    blocks,
    calls,
    experts,
    fused,
    norms,
    positions,
    recurrent,
    settings,
    shared_keys,
    tensors,
    zeros,
)
from logitproof.verify.diagnosis.catalogue.symptom import Symptom
from logitproof.verify.judges.faults import Fault


def usual_faults(symptom: Symptom) -> Iterator[Fault]:
    """Yields the faults that could cause the symptom. Of two that compute the same, the likelier comes first."""
    parts = [settings, attention, shared_keys, positions, norms, experts, recurrent, tensors, fused, blocks, zeros]
    # A fault at the edge of a call is likelier where the engine told its calls than where they must be guessed.
    parts.insert(0 if len(symptom.chunks) > 1 else len(parts), calls)
    faults = [fault for part in parts for fault in part.usual_faults(symptom)]
    # A fitted value can imitate a fault that has none.
    yield from sorted(faults, key=lambda fault: bool(fault.guesses))


def rare_faults(symptom: Symptom) -> Iterator[Fault]:
    """Yields the unlikely faults, which are tried last and only as far as the search's effort allows."""
    in_any_call = [fault for part in (settings, attention, positions) for fault in part.usual_faults(symptom)]
    yield from calls.from_the_second_call(symptom, in_any_call)
    for part in (attention, experts, tensors):
        yield from part.rare_faults(symptom)
