"""Writes one prompt's taps to a trace file."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from logitproof.engines.probes import load_probes, prompt_file
from logitproof.engines.registry import BackendSettings, open_backend
from logitproof.errors import InputError
from logitproof.formats.files import replacing
from logitproof.formats.stored import Array
from logitproof.formats.traces import require_trace_suffix, write_trace
from logitproof.graph.taps import role_of
from logitproof.locations import user_path
from logitproof.model.subject import Subject
from logitproof.progress import progress_bar
from logitproof.results.result import CheckResult
from logitproof.verify.settings import TraceSettings


def trace(subject: Subject, backend: BackendSettings, settings: TraceSettings) -> CheckResult:
    out, model = user_path(settings.out), subject.model
    require_trace_suffix(out)
    probes = load_probes(settings.prompts, model, subject.source, settings.max_tokens)
    if settings.index >= len(probes.token_ids):
        raise InputError(f"there is no prompt {settings.index} among {probes.described}; they count from 0")
    name, token_ids = list(probes.token_ids.items())[settings.index]
    taps: dict[str, Array] = {}
    with (
        replacing(out, (*model.files, prompt_file(settings.prompts))) as scratch,
        open_backend(backend, model) as runner,
        progress_bar("Tracing", len(wanted := select_taps(runner.taps(), settings.taps))) as advance,
    ):

        def keep(tap: str, value: Array) -> Array:
            advance(1)
            return taps.setdefault(tap, value)

        runner.forward(token_ids, keep, wanted)
        # llama.cpp's own rounding is all within what this declaration allows for.
        exact = all(runner.precision(tap) == "float32" for tap in runner.taps())
        cache = {} if runner.rounding.cache_type in ("f32", "f16") else {"cache_type": runner.rounding.cache_type}
        write_trace(scratch, token_ids, taps, "float32" if exact else "ggml", **cache)
    return CheckResult(
        headline=f"wrote a trace: {len(taps)} taps of {len(token_ids)} tokens, by {backend.name}",
        summary=[
            f"Traced {name!r}, of {probes.described}.",
            *(note for note in probes.left_out if repr(name) in note),
        ],
        metrics={"taps": len(taps), "tokens": len(token_ids)},
        details={"taps": wanted},
        attachments={"prompts": [probes.identities[settings.index]]},
        outputs=[out],
    )


def select_taps(taps: Sequence[str], patterns: Sequence[str]) -> list[str]:
    selected = set()
    for pattern in patterns:
        matching = {tap for tap in taps if fnmatchcase(tap, pattern) or role_of(tap) == pattern}
        if not matching:
            raise InputError(f"no tap matches {pattern!r}; try a name such as blk.0.q, resid_post or 'blk.3.*'")
        selected |= matching
    return [tap for tap in taps if tap in selected]
