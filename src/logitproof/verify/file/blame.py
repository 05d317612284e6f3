"""Decides who can mend a setting that differs from the source's, and which keys would do it."""

from dataclasses import replace

import numpy as np

from logitproof.errors import InputError
from logitproof.families.gguf_keys import WINDOW
from logitproof.formats.gguf_writer import Plain, typed
from logitproof.graph.operators import Scores
from logitproof.graph.rope import single
from logitproof.model.model import NativeModel
from logitproof.results.causes import key_remedy
from logitproof.results.findings import FileFault, Finding, finding
from logitproof.verify.file.steps import compare_steps, require_same_shape

KeyChanges = dict[str, Plain | None]
"""A value of None removes its key."""

_IGNORED_EVERYWHERE = {"rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"}
_KEEP_WITHIN = "No GGUF can change this. With llama.cpp, keep the prompt and the reply within the window."
_OTHER_ENGINE = "No GGUF can change this. Run this model with an engine that has the setting."


def blamed(fault: FileFault, source: NativeModel, file: NativeModel, longest_prompt: int) -> FileFault:
    """The engine is at fault where no key mends it, and where llama.cpp would ignore the keys that the file lacks."""
    found, changes = fault.finding, _key_changes(fault.finding.cause, source, file)
    architecture, ignored = file.family.architecture, file.family.ignored_keys | _IGNORED_EVERYWHERE
    if changes == {} or (changes is None and (source.gguf or not _same_tables(source, file))):
        return fault
    if changes is None or (not source.gguf and all(key in ignored and not _states(file, key) for key in changes)):
        is_window = found.cause == "sliding_window"
        detail = f"{found.detail} llama.cpp has no such setting for the {architecture} architecture."
        limit = replace(found, blame="engine", detail=detail, remedy=_KEEP_WITHIN if is_window else _OTHER_ENGINE)
        return replace(fault, finding=limit, warning=is_window and longest_prompt <= (found.position or 0))
    # Between two GGUF files, such a key changes nothing in llama.cpp.
    fault = replace(fault, warning=bool(source.gguf) and changes.keys() <= ignored)
    remedy = key_remedy({f"{architecture}.{key}": value for key, value in changes.items()})
    return replace(fault, finding=replace(found, remedy=remedy))


def ignored_window(file: NativeModel) -> Finding | None:
    """For prompts that are too short to show it in the engine's own taps."""
    window, architecture = file.graph.window, file.family.architecture
    if WINDOW not in file.family.ignored_keys or not window or window >= file.extent.context_length:
        return None
    detail = (
        f"The file has a window of {window:,} tokens, and llama.cpp ignores it for the {architecture} architecture."
    )
    first = next(tap for tap, op in file.graph.ops(Scores).items() if op.window)
    return finding("engine", "sliding_window", detail, first, window, _KEEP_WITHIN)


def _states(file: NativeModel, key: str) -> bool:
    assert file.gguf
    value = file.gguf.metadata.get(f"{file.family.architecture}.{key}")
    return value is not None and (key != WINDOW or bool(value))


def _key_changes(cause: str, source: NativeModel, file: NativeModel) -> KeyChanges | None:
    """The fewest that mend the cause, found by trying them on the file's header. None if keys alone do not."""
    assert file.gguf
    prefix, (wanted, _) = f"{file.family.architecture}.", file.family.gguf_values(source.settings)
    found = {key.removeprefix(prefix): value for key, value in file.gguf.metadata.items() if key.startswith(prefix)}
    differing = {
        key: _short(wanted.get(key)) for key in wanted | found if _short(wanted.get(key)) != _short(found.get(key))
    }

    def causes(changes: KeyChanges) -> set[str]:
        try:
            changed = _with_keys(file, {prefix + key: value for key, value in changes.items()})
            require_same_shape(source, changed)
        except InputError:
            return {cause}
        return {each.finding.cause for each in compare_steps(source, changed)}

    if cause in (left := causes(differing)):
        return None
    tolerated = (left | causes({})) - {cause}
    for key in list(differing):
        if causes(fewer := {other: value for other, value in differing.items() if other != key}) <= tolerated:
            differing = fewer
    return differing


def _with_keys(file: NativeModel, changes: KeyChanges) -> NativeModel:
    assert file.gguf
    fields = {key: field for key, field in file.gguf.fields.items() if key not in changes}
    fields |= {
        key: typed(single(each) if isinstance(each, float) else each)
        for key, each in changes.items()
        if each is not None
    }
    settings, _ = file.family.read_gguf(replace(file.gguf, fields=fields))
    return replace(file, extent=file.family.graph(settings))


def _same_tables(source: NativeModel, file: NativeModel) -> bool:
    """Whether the file has the tensors of RoPE factors that its source calls for."""
    assert file.gguf
    _, wanted = file.family.gguf_values(source.settings)
    found = {name: file.gguf.tensors[name].rows()[0] for name in file.family.rope_tables if name in file.gguf.tensors}
    return wanted.keys() == found.keys() and all(
        table.shape == found[name].shape and np.allclose(table, found[name]) for name, table in wanted.items()
    )


def _short(value: Plain | None) -> Plain | None:
    """A float as the few digits that give the same float32."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
