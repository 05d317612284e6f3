"""Compares a GGUF's steps with its source's, setting by setting."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from logitproof.errors import InputError
from logitproof.graph.graph import Graph
from logitproof.graph.step import Mismatch, Op
from logitproof.model.model import NativeModel
from logitproof.results.findings import FileFault, finding

# Within a block, other settings follow from the number of heads, and from whether it has a window at all.
_FOLLOWERS = {
    "gqa_mapping": ("attention_scale", "rotary_dim", "rope_scaling"),
    "sliding_window": ("rope_base", "rope_scaling"),
}


def require_same_shape(source: NativeModel, file: NativeModel) -> None:
    """Raises InputError unless the two have the same steps, with weights of the same shapes."""
    sizes = [
        (name, getattr(source.graph, name), getattr(file.graph, name)) for name in ("layers", "width", "vocab_size")
    ]
    differing = [f"{name} {wanted} against {found}" for name, wanted, found in sizes if wanted != found]
    ours, theirs = _outline(source.graph), _outline(file.graph)
    odd = next((tap for tap in ours | theirs if ours.get(tap) != theirs.get(tap)), None)
    if odd and not differing:
        wanted, found = (side[odd][0] if odd in side else "absent" for side in (ours, theirs))
        differing = [f"{odd} is {wanted} against {found}"]
    if differing:
        raise InputError(f"{source.path} is another model than {file.path}: {', '.join(differing)}")


def _outline(graph: Graph) -> dict[str, tuple[str, tuple[str, ...]]]:
    """Describes each step's operator and weights in words, and lists its inputs."""
    outline = {}
    for step in graph.steps:
        shapes = [" x ".join(map(str, graph.weight_shapes[name])) for name in step.unbiased_weights]
        sizes = f" of {len(shapes)} times {shapes[0]}" if len(shapes) > 2 else f" of {' and '.join(shapes)}"
        outline[step.tap] = type(step.op).__name__ + (sizes if shapes else ""), step.inputs
    return outline


def compare_steps(source: NativeModel, file: NativeModel) -> list[FileFault]:
    """Returns one fault for each cause, placed at the first step that it changes."""
    by_cause: dict[str, list[tuple[str, Mismatch]]] = {}
    for cause, tap, mismatch in _mismatches(source.graph, file.graph):
        by_cause.setdefault(cause, []).append((tap, mismatch))
    faults = []
    for cause, found in by_cause.items():
        ops: dict[str, Op] = {}
        for tap, mismatch in found:
            ops[tap] = replace(ops.get(tap, source.graph[tap].op), **mismatch.changes)
        own = [(tap, mismatch) for tap, mismatch in found if mismatch.cause == cause]
        detail = " ".join(list(dict.fromkeys(_in_words(mismatch) for _, mismatch in own))[:3])
        # A window first shows at its own length.
        windows = [size for size in (own[0][1].wanted, own[0][1].found) if size and cause == "sliding_window"]
        position = min((size for size in windows if isinstance(size, int)), default=None)
        faults.append(FileFault(finding("file", cause, detail, own[0][0] if windows else found[0][0], position), ops))
    return faults


def is_approximation(source: NativeModel, fault: FileFault) -> bool:
    return all(source.family.approximates(source.graph[tap].op, op) for tap, op in fault.ops.items())


def _mismatches(wanted: Graph, found: Graph) -> Iterator[tuple[str, str, Mismatch]]:
    """Yields each mismatch after the cause that it is counted under and its tap."""
    context = min(wanted.context_length, found.context_length)
    idle = wanted.idle_taps(context) & found.idle_taps(context)
    for steps in wanted.by_stage.values():
        ops = [(step.tap, step.op, found[step.tap].op) for step in steps]
        listed = [(tap, mismatch) for tap, ours, theirs in ops for mismatch in ours.mismatches(theirs)]
        leading = [each.cause for _, each in listed if each.cause == "gqa_mapping" or None in (each.wanted, each.found)]
        leaders = {follower: cause for cause in leading for follower in _FOLLOWERS.get(cause, ())}
        # A window that holds the whole context changes nothing, unless it also chooses the block's RoPE.
        felt = (
            ours.for_context(context).mismatches(theirs.for_context(context))
            for tap, ours, theirs in ops
            if tap not in idle
        )
        causes = {leaders.get(mismatch.cause, mismatch.cause) for each in felt for mismatch in each}
        counted = ((leaders.get(mismatch.cause, mismatch.cause), tap, mismatch) for tap, mismatch in listed)
        yield from (each for each in counted if each[0] in causes)


def _in_words(mismatch: Mismatch) -> str:
    found, wanted = (
        "none" if each is None else np.float32(each) if isinstance(each, float) else each
        for each in (mismatch.found, mismatch.wanted)
    )
    return f"{mismatch.label} is {found!s} in the file and {wanted!s} in the source."
