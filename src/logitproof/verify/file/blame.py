"""Decides who can mend a setting that differs from the source's, and which keys would do it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from logitproof.errors import InputError
from logitproof.families.gguf_keys import WINDOW
from logitproof.formats.gguf_writer import Plain, typed
from logitproof.formats.thresholds import threshold
from logitproof.graph.operators import Scores
from logitproof.graph.step import Op
from logitproof.model.model import NativeModel
from logitproof.results.causes import key_remedy
from logitproof.results.causes import remedy as usual_remedy
from logitproof.results.findings import FileFault, Finding, finding
from logitproof.verify.file.steps import compare_steps, is_approximation, require_same_shape

Value = TypeVar("Value")
KeyChanges = dict[str, Plain | None]
"""A value of None removes its key."""

_COMPARED_APART = ("context_length", "pooling_type")
_KEEP_WITHIN = "No GGUF can change this. With llama.cpp, keep the prompt and the reply within the window."
_NEAR_ENOUGH = "No GGUF can change this. The two compute nearly the same; for exact results, run the checkpoint."
_OTHER_ENGINE = "No GGUF can change this. Run this model with an engine that has the setting."


def setting_faults(source: NativeModel, file: NativeModel, longest_prompt: int) -> list[FileFault]:
    """Compares the settings. What even the best keys leave wrong is llama.cpp's limit, and the rest is the file's."""
    if not compare_steps(source, file):
        return []
    best = None if source.gguf or not _same_tables(source, file) else _with_keys(source, file, _differing(source, file))
    attainable = source.with_ops(dict(_limited_ops(source, best, file))) if best else source
    faults = [_as_limit(fault, source, file, longest_prompt) for fault in compare_steps(source, attainable)]
    own = [_blamed(fault, attainable, file, longest_prompt) for fault in compare_steps(attainable, file)]
    return faults + _one_for_each_remedy(own)


def _one_for_each_remedy(faults: list[FileFault]) -> list[FileFault]:
    """One wrong key can change several settings. That is one fault, named after the first step that it changes."""
    merged: dict[tuple[str, str], FileFault] = {}
    for fault in faults:
        found = fault.finding
        names_keys = found.blame == "file" and not fault.warning and found.remedy != usual_remedy("file", found.cause)
        if first := merged.get(key := (found.remedy, "" if names_keys else found.cause)):
            both = replace(first.finding, detail=f"{first.finding.detail} {found.detail}")
            merged[key] = replace(first, finding=both, ops={**fault.ops, **first.ops})
        else:
            merged[key] = fault
    return list(merged.values())


def _limited_ops(source: NativeModel, best: NativeModel, file: NativeModel) -> Iterator[tuple[str, Op]]:
    """Yields the source's operators, with the best keys' value wherever both those keys and the file differ from it."""
    for step in source.graph.steps:
        op, wrong = step.op, {each.label for each in step.op.mismatches(file.graph[step.tap].op)}
        for mismatch in step.op.mismatches(best.graph[step.tap].op):
            op = replace(op, **mismatch.changes) if mismatch.label in wrong else op
        yield step.tap, op


def _as_limit(fault: FileFault, source: NativeModel, file: NativeModel, longest_prompt: int) -> FileFault:
    found, is_window = fault.finding, fault.finding.cause == "sliding_window"
    detail = f"{found.detail} llama.cpp has no such setting for the {file.family.architecture} architecture."
    is_near = is_approximation(source, fault)
    remedy = _KEEP_WITHIN if is_window else _NEAR_ENOUGH if is_near else _OTHER_ENGINE
    is_harmless = is_near or (is_window and longest_prompt <= (found.position or 0))
    return replace(fault, finding=replace(found, blame="engine", detail=detail, remedy=remedy), warning=is_harmless)


def _blamed(fault: FileFault, source: NativeModel, file: NativeModel, longest_prompt: int) -> FileFault:
    """A file that says nothing of a setting is not at fault where llama.cpp would ignore whatever it said."""
    changes = _key_changes(fault.finding.cause, source, file)
    ignored = file.family.ignored_keys()
    if not changes:
        return fault
    if not source.gguf and all(key in ignored and not _states(file, key) for key in changes):
        return _as_limit(fault, source, file, longest_prompt)
    remedy = key_remedy(_named(file, changes))
    # Between two GGUF files, such a key changes nothing in llama.cpp.
    is_idle = bool(source.gguf) and changes.keys() <= ignored
    return replace(fault, finding=replace(fault.finding, remedy=remedy), warning=is_idle)


def wiring_fault(source: NativeModel, file: NativeModel) -> Finding | None:
    """Explains a file whose steps are not its source's. Returns None unless changing a few keys would mend it."""
    ours, theirs = source.graph.weight_shapes, file.graph.weight_shapes
    if not file.gguf or not theirs.items() <= ours.items():
        return None
    # A wrong key can leave some of the file's tensors unused, such as a block's own indexer.
    stored = file.settings.changed_to(source.settings).tensor_map(in_gguf=True, present=file.gguf.tensors)
    if any(stored.name(name) not in file.gguf.tensors for name in ours.keys() - theirs.keys()):
        return None
    if not _with_keys(source, file, needed := _differing(source, file)):
        return None
    named = _named(file, fewest_changes(needed, lambda fewer: _with_keys(source, file, fewer) is not None))
    detail = f"By {' and '.join(named)}, the file connects a block's layers in another way than the source does."
    return finding("file", "metadata", detail, remedy=key_remedy(named))


def ignored_window(file: NativeModel) -> Finding | None:
    """Reports a window that llama.cpp ignores, where the prompts are too short for the engine's taps to show it."""
    window, architecture = file.graph.window, file.family.architecture
    if WINDOW not in file.family.ignored_keys() or not window or window >= file.extent.context_length:
        return None
    detail = (
        f"The file has a window of {window:,} tokens, and llama.cpp ignores it for the {architecture} architecture."
    )
    first = next(tap for tap, op in file.graph.ops(Scores).items() if op.window)
    return finding("engine", "sliding_window", detail, first, window, _KEEP_WITHIN)


def _named(file: NativeModel, changes: KeyChanges) -> KeyChanges:
    """Puts the architecture's name before each key."""
    return {f"{file.family.architecture}.{key}": value for key, value in changes.items()}


def _states(file: NativeModel, key: str) -> bool:
    value = file.header.metadata.get(f"{file.family.architecture}.{key}")
    return value is not None and (key != WINDOW or bool(value))


def _differing(source: NativeModel, file: NativeModel) -> KeyChanges:
    """Returns the changes that would give the file the keys that `convert` writes for the source."""
    prefix, predicting = f"{file.family.architecture}.", file.settings.prediction_layers
    wanted = file.settings.changed_to(source.settings).changed(prediction_layers=predicting).gguf_keys()
    found = {key.removeprefix(prefix): value for key, value in file.header.metadata.items() if key.startswith(prefix)}
    values = {key: _short(wanted.get(key)) for key in wanted | found if key not in _COMPARED_APART}
    return {key: value for key, value in values.items() if value != _short(found.get(key))}


def _key_changes(cause: str, source: NativeModel, file: NativeModel) -> KeyChanges:
    """Tries changes on the file's header, and returns the fewest that mend the cause, or none if keys cannot."""

    def causes(changes: KeyChanges) -> set[str]:
        changed = _with_keys(source, file, changes)
        return {each.finding.cause for each in compare_steps(source, changed)} if changed else {cause}

    if cause in (left := causes(needed := _differing(source, file))):
        return {}
    tolerated = (left | causes({})) - {cause}
    return fewest_changes(needed, lambda fewer: causes(fewer) <= tolerated)


def fewest_changes(changes: dict[str, Value], suffice: Callable[[dict[str, Value]], bool]) -> dict[str, Value]:
    """Drops each change in turn, if the others suffice without it."""
    for key in list(changes):
        if suffice(fewer := {other: value for other, value in changes.items() if other != key}):
            changes = fewer
    return changes


def _with_keys(source: NativeModel, file: NativeModel, changes: KeyChanges) -> NativeModel | None:
    """Returns the file with the changes, or None if it would contradict itself or have other steps than its source."""
    fields = {key: None if value is None else typed(value) for key, value in _named(file, changes).items()}
    try:
        settings, _ = file.family.read_gguf(file.header.edited(fields))
        graph = settings.changed(pooling=file.settings.pooling).graph()
        require_same_shape(source, changed := replace(file, extent=graph))
    except InputError:
        return None
    return changed


def _same_tables(source: NativeModel, file: NativeModel) -> bool:
    """Says whether the file has the tensors of RoPE factors that its source calls for."""
    wanted = file.settings.changed_to(source.settings).gguf_tables()
    found = {name: each.rows()[0] for name, each in file.header.tensors.items() if name in file.family.rope_tables}
    allowed = threshold("file.table_relative"), threshold("file.table_absolute")
    return wanted.keys() == found.keys() and all(
        table.shape == found[name].shape and np.allclose(table, found[name], *allowed) for name, table in wanted.items()
    )


def _short(value: Plain | None) -> Plain | None:
    """Rounds a float to the few digits that give the same float32."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
