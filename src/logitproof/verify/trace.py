"""Writes one prompt's taps to a trace file."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from fnmatch import fnmatchcase

from logitproof.engines.any_family.values import token_axis, token_rows
from logitproof.engines.llamacpp.node import NodeKey
from logitproof.engines.llamacpp.runner import Runner
from logitproof.engines.probes import load_probes, prompt_file
from logitproof.engines.registry import BackendSettings, LlamaCppSettings, open_backend
from logitproof.errors import InputError
from logitproof.formats.files import replacing
from logitproof.formats.stored import Array
from logitproof.formats.traces import CacheType, require_trace_suffix, write_trace
from logitproof.graph.taps import role_of, tap_name
from logitproof.locations import user_path
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.model.subject import GenericSubject, Subject
from logitproof.progress import progress_bar
from logitproof.results.result import CheckResult
from logitproof.verify.settings import TraceSettings


@dataclass(frozen=True)
class _Traced:
    taps: dict[str, Array]
    engine: str
    precision: str = "float32"
    cache_type: CacheType = "f32"
    notes: Sequence[str] = ()


def trace(subject: Subject | GenericSubject, backend: BackendSettings, settings: TraceSettings) -> CheckResult:
    out, model = user_path(settings.out), subject.model
    require_trace_suffix(out)
    probes = load_probes(settings.prompts, model, subject.source, settings.max_tokens)
    if settings.index >= len(probes.token_ids):
        raise InputError(f"there is no prompt {settings.index} among {probes.described}; they count from 0")
    name, token_ids = list(probes.token_ids.items())[settings.index]
    with replacing(out, (*model.files, prompt_file(settings.prompts))) as scratch:
        if isinstance(model, NativeModel):
            traced = _with_steps(model, backend, token_ids, settings.taps)
        elif backend.name == "llamacpp":
            traced = _in_llamacpp(model, backend, token_ids, settings.taps)
        elif backend.name in ("numpy", "torch", "transformers"):
            traced = _in_transformers(model, subject.source, token_ids, settings.taps)
        else:
            raise InputError(f"{model.path} is of no native family, so its backend must be transformers or llamacpp")
        cache = {} if traced.cache_type in ("f32", "f16") else {"cache_type": traced.cache_type}
        write_trace(scratch, token_ids, traced.taps, traced.precision, **cache)
    return CheckResult(
        headline=f"wrote a trace: {len(traced.taps)} taps of {len(token_ids)} tokens, by {traced.engine}",
        summary=[
            f"Traced {name!r}, of {probes.described}.",
            *(note for note in probes.left_out if repr(name) in note),
            *traced.notes,
        ],
        metrics={"taps": len(traced.taps), "tokens": len(token_ids)},
        details={"taps": list(traced.taps)},
        attachments={"prompts": [probes.identities[settings.index]]},
        outputs=[out],
    )


def _with_steps(model: NativeModel, backend: BackendSettings, token_ids: list[int], patterns: list[str]) -> _Traced:
    taps: dict[str, Array] = {}
    with (
        open_backend(backend, model) as runner,
        progress_bar("Tracing", len(wanted := select_taps(runner.taps(), patterns))) as advance,
    ):

        def keep(tap: str, value: Array) -> Array:
            advance(1)
            return taps.setdefault(tap, value)

        runner.forward(token_ids, keep, wanted)
        # llama.cpp's own rounding is all within what this declaration allows for.
        exact = all(runner.precision(tap) == "float32" for tap in runner.taps())
        in_order = {tap: taps[tap] for tap in wanted if tap in taps}
        return _Traced(in_order, backend.name, "float32" if exact else "ggml", runner.rounding.cache_type)


def _in_llamacpp(model: ModelFiles, backend: LlamaCppSettings, token_ids: list[int], patterns: list[str]) -> _Traced:
    """Only a block's output has one label in all of llama.cpp's families."""
    labels = {f"l_out-{layer}": tap_name(layer, "resid_post") for layer in range(model.extent.layers)}
    wanted, taps = select_taps([*labels.values(), "logits"], patterns), dict[str, Array]()

    def take(key: NodeKey, values: Array, _: object) -> None:
        if (axis := token_axis(values.shape, len(token_ids))) is not None:
            taps[labels[key[0]]] = token_rows(values, axis)

    with closing(Runner(model, backend.cache_type, backend.flash_attention, backend.build())) as runner:
        runner.empty_context(len(token_ids))
        watched = [(label, None) for label, tap in labels.items() if tap in wanted]
        logits = runner.decode([token_ids], 0, watched, take)
    taps |= {"logits": logits} if "logits" in wanted else {}
    return _Traced(taps, backend.name, "ggml", runner.rounding().cache_type)


def _in_transformers(
    model: ModelFiles, source: ModelFiles | None, token_ids: list[int], patterns: list[str]
) -> _Traced:
    from logitproof.engines.any_family.tapped import TappedNetwork
    from logitproof.verify.network.opening import open_network

    network = TappedNetwork(*open_network(model, source), model)
    with progress_bar("Tracing", None):
        taps = network.trace(token_ids, select_taps([*network.taps(), "logits"], patterns))
    return _Traced(taps, "transformers", notes=network.notes)


def select_taps(taps: Sequence[str], patterns: Sequence[str]) -> list[str]:
    selected = set()
    for pattern in patterns:
        matching = {tap for tap in taps if fnmatchcase(tap, pattern) or role_of(tap) == pattern}
        if not matching:
            raise InputError(f"no tap matches {pattern!r}; try a name such as blk.0.q, resid_post or 'blk.3.*'")
        selected |= matching
    return [tap for tap in taps if tap in selected]
