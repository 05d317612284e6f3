"""Decides who can mend a setting that differs from the source's, and which keys would do it."""

from dataclasses import replace

import numpy as np

from logitproof.families.decoder.gguf import gguf_values
from logitproof.families.gguf_keys import EXPERT_NORM, LOCAL_BASE, LOGIT_CAP, PATTERN, SCALE, SCORE_CAP, WINDOW
from logitproof.formats.gguf_writer import Plain
from logitproof.model.model import Model
from logitproof.results.causes import key_remedy
from logitproof.results.findings import FileFault, Finding, finding

_HEADS = ("attention.head_count", "attention.key_length", "attention.value_length", "rope.dimension_count")
# How the keys start that decide each cause.
_KEYS = {
    "norm_epsilon": ("attention.layer_norm_rms_epsilon",),
    "attention_scale": (SCALE,),
    "causal_mask": ("attention.causal",),
    "softcap": (SCORE_CAP, LOGIT_CAP),
    "router": ("expert_used_count", EXPERT_NORM),
    "gqa_mapping": _HEADS,
    "sliding_window": (WINDOW, PATTERN),
    "rope_base": ("rope.freq_base", LOCAL_BASE),
    "rotary_dim": ("rope.dimension_count",),
    "rope_scaling": ("rope.scal",),
}
_IGNORED_EVERYWHERE = {"rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"}
_KEEP_WITHIN = "No GGUF can change this. With llama.cpp, keep the prompt and the reply within the window."
_OTHER_ENGINE = "No GGUF can change this. Run this model with an engine that has the setting."


def blamed(fault: FileFault, source: Model, file: Model, longest_prompt: int) -> FileFault:
    """A file that says nothing of a setting is not at fault where llama.cpp would ignore whatever it said."""
    found, changes = fault.finding, _key_changes(fault.finding.cause, source, file)
    architecture, ignored = file.family.architecture, file.family.ignored_keys | _IGNORED_EVERYWHERE
    assert file.gguf
    unsaid = all(key in ignored and not _states(file, key) for key in changes or ())
    if found.cause == "activation" or (changes and unsaid and not source.gguf):
        is_window = found.cause == "sliding_window"
        detail = f"{found.detail} llama.cpp has no such setting for the {architecture} architecture."
        limit = replace(found, blame="engine", detail=detail, remedy=_KEEP_WITHIN if is_window else _OTHER_ENGINE)
        return replace(fault, finding=limit, warning=is_window and longest_prompt <= (found.position or 0))
    if not changes:
        return fault
    # Between two GGUF files, such a key changes nothing in llama.cpp.
    fault = replace(fault, warning=bool(source.gguf) and changes.keys() <= ignored)
    remedy = key_remedy({f"{architecture}.{key}": value for key, value in changes.items()})
    return replace(fault, finding=replace(found, remedy=remedy))


def ignored_window(file: Model) -> Finding | None:
    """For prompts that are too short to show it in the engine's own taps."""
    window, architecture = file.spec.window, file.family.architecture
    if WINDOW not in file.family.ignored_keys or not window or window >= file.spec.context_length:
        return None
    detail = (
        f"The file has a window of {window:,} tokens, and llama.cpp ignores it for the {architecture} architecture."
    )
    return finding(
        "engine", "sliding_window", detail, f"blk.{min(file.spec.local_layers)}.scores", window, _KEEP_WITHIN
    )


def _states(file: Model, key: str) -> bool:
    assert file.gguf
    value = file.gguf.metadata.get(f"{file.family.architecture}.{key}")
    return value is not None and (key != WINDOW or bool(value))


def _key_changes(cause: str, source: Model, file: Model) -> dict[str, Plain | None] | None:
    """None where keys alone do not mend it."""
    assert file.gguf
    family, prefix = file.family, f"{file.family.architecture}."
    wanted, tables = gguf_values(family, source.spec)
    stored_tables = {
        name: file.gguf.tensors[name].rows()[0] for name in family.rope_tables if name in file.gguf.tensors
    }
    same_tables = tables.keys() == stored_tables.keys() and all(
        table.shape == stored_tables[name].shape and np.allclose(table, stored_tables[name])
        for name, table in tables.items()
    )
    if cause in ("rope_scaling", "rotary_dim", "gqa_mapping") and not same_tables:
        return None
    found = {key.removeprefix(prefix): value for key, value in file.gguf.metadata.items() if key.startswith(prefix)}
    keys = [key for key in wanted | found if key.startswith(_KEYS.get(cause, ()))]
    return {key: _short(wanted.get(key)) for key in keys if _short(wanted.get(key)) != _short(found.get(key))}


def _short(value: Plain | None) -> Plain | None:
    """A float as the few digits that give the same float32."""
    return float(str(np.float32(value))) if isinstance(value, float) else value
