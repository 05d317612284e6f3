"""Runs `verify` on each planted fault of one family, and on the same files and engine without any."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from random import Random

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from logitproof.contract.planting import in_calls, in_conversions, in_engines, in_files, in_layers, in_tokenizers
from logitproof.contract.planting.bench import TOKENS, Bench
from logitproof.contract.planting.checkpoints import write_checkpoint
from logitproof.contract.planting.configs import random_config
from logitproof.contract.planting.draft import NOWHERE, Draft
from logitproof.contract.planting.narrow_engines import NARROW_ENGINES
from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.engines.llamacpp.requests import Quantization
from logitproof.engines.probes import spread_ids
from logitproof.evidence.resolve import resolve
from logitproof.evidence.settings import settings_for
from logitproof.families.tiny import VOCABULARY
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.gguf_writer import PendingTensor, typed, write_gguf
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.formats.traces import write_trace
from logitproof.graph.taps import role_of
from logitproof.model.model import open_model
from logitproof.publish.convert import convert, file_type
from logitproof.results.findings import Finding
from logitproof.results.result import CheckResult
from logitproof.verify.judges.noise import STEP_SIGMAS
from logitproof.verify.tolerances import step_profile

_TYPES = ("f32", "f16", "bf16", "q8_0", "q4_0", "q5_1")
_WIDE_TYPES = ("f32", "q4_k_m", "q6_k")
_TAP_SETS = {"all taps": None, "block taps": ("embed", "resid_post", "logits", "pooled")}

EngineTrace = dict[str, Array]


@dataclass(frozen=True)
class Case:
    family: str
    type: str
    seen_by: str
    planter: str
    planted: dict[str, int | None]
    """This maps each cause to the first block affected. It is empty for a control."""
    observable: bool
    verdict: str | None
    found: list[tuple[str, int | None]]
    wrongly_blamed: bool
    precision: str = "float32"
    """The fault was planted in an engine of this precision."""


@dataclass(frozen=True)
class PlantedFile:
    path: Path
    type: str
    draft: Draft
    planters: list[str]
    causes: dict[str, int | None]


def planted_files(model_type: str, seed: int) -> Iterator[PlantedFile]:
    with tempfile.TemporaryDirectory() as folder, Quantizer() as quantizer:
        yield from _Trials(model_type, Random(f"{model_type} {seed}"), Path(folder), quantizer).planted_files()


def family_cases(model_type: str, seed: int) -> list[Case]:
    with tempfile.TemporaryDirectory() as folder, Quantizer() as quantizer:
        trials = _Trials(model_type, Random(f"{model_type} {seed}"), Path(folder), quantizer)
        return [*trials.in_files(), *trials.in_engines()]


class _Trials:
    def __init__(self, model_type: str, random: Random, folder: Path, quantizer: Quantizer) -> None:
        self._family, self._random, self._folder, self._quantizer = model_type, random, folder, quantizer
        wide = model_type == "qwen2"
        self._types = _WIDE_TYPES if wide else _TYPES
        self._source = write_checkpoint(folder / "m", random_config(model_type, random, wide), random.getrandbits(32))
        convert(open_model(self._source), folder / "exact.gguf", "f32")
        self._exact = open_model(folder / "exact.gguf")

    def in_files(self) -> Iterator[Case]:
        for type_name in self._types:
            result = _verified(self._file(self._draft(), type_name), self._source, "llamacpp")
            result.findings += _unexpected_warnings(result)
            yield self._case(type_name, "both legs", [], {}, result, "file")
        for planted in self.planted_files():
            result = _verified(planted.path, planted.draft.source, "none")
            # A fault that is reported only as a warning counts as missed, unless that is its right answer.
            if planted.draft.is_warning:
                result.findings += _unexpected_warnings(result)
            yield self._case(planted.type, "file leg", planted.planters, planted.causes, result, planted.draft.blame)

    def planted_files(self) -> Iterator[PlantedFile]:
        """Yields a file for each fault that the family can have. Each file is overwritten by the next."""
        of_text = {} if "logits" not in self._exact.graph else in_tokenizers.plants
        by_name = {**in_files.plants, **in_conversions.plants, **of_text}
        pairs = [("another_epsilon", "some_rows_damaged")]
        if of_text:
            pairs.append(("another_splitting", "another_end_of_turn"))
        for names in [*([name] for name in by_name), *map(list, pairs)]:
            draft = self._draft()
            planted = {by_name[name][0]: by_name[name][1](draft) for name in names}
            type_name = self._random.choice(
                [each for each in self._types if each[0] == "q" or not draft.needs_quantizing]
            )
            if None not in planted.values():
                yield PlantedFile(self._file(draft, type_name), type_name, draft, names, planted)

    def in_engines(self) -> Iterator[Case]:
        by_name = {**in_engines.plants, **in_layers.plants, **in_calls.plants}
        pairs = [("another_base", "a_matrix_scaled"), ("another_activation", "keys_and_values_exchanged")]
        files = {name: self._file(self._draft(), name, f"{name}.gguf") for name in self._types}
        sound = {name: self._trace(self._bench(path)) for name, path in files.items()}
        rounded: dict[tuple[str, str], EngineTrace] = {}
        for type_name, path in files.items():
            yield from self._judged(path, type_name, [], {}, sound[type_name], sound[type_name])
        # Each engine that rounds takes one float file and one quantized one.
        narrow_types = [
            self._random.choice([x for x in self._types if (x[0] == "q") == each]) for each in (False, True)
        ]
        for type_name, precision in product(narrow_types, NARROW_ENGINES):
            bench = self._bench(files[type_name])
            with bench.patches:
                NARROW_ENGINES[precision](bench)
                trace = rounded[type_name, precision] = self._trace(bench)
            yield from self._judged(files[type_name], type_name, [], {}, trace, trace, {"precision": precision})
        for names in [*([name] for name in by_name), *pairs]:
            type_name, precision = self._random.choice(self._types), self._random.choice(list(NARROW_ENGINES))
            bench, path, exact = self._bench(files[type_name]), files[type_name], sound[type_name]
            # Of a pair, it is not known which fault stands out from the rounding.
            is_also_narrow = type_name in narrow_types and len(names) == 1
            with bench.patches:
                planted = {by_name[name][0]: by_name[name][1](bench) for name in names}
                if None in planted.values():
                    continue
                trace = self._trace(bench)
                if is_also_narrow:
                    NARROW_ENGINES[precision](bench)
                    narrow = self._trace(bench)
            yield from self._judged(path, type_name, names, planted, trace, exact, bench.declared)
            if is_also_narrow:
                shown = {
                    tap for tap in trace if _stands_out(trace[tap], exact[tap], rounded[type_name, precision][tap])
                }
                declared = bench.declared | {"precision": precision}
                yield from self._judged(path, type_name, names, planted, narrow, exact, declared, shown)
        yield from self._overflow()

    def _overflow(self) -> Iterator[Case]:
        draft = self._draft()
        name = draft.pick(r"blk\.\d+\.attn_v\.weight") or draft.pick(r"blk\.\d+\.attn_qkv\.weight")
        if name is None:
            return
        draft.tensors[name][-1] *= 1e6
        path = self._file(draft, "bf16")
        sound, bench = self._trace(self._bench(path)), self._bench(path)
        with bench.patches:
            in_engines.a_float16_cache(bench)
            trace = self._trace(bench)
        yield from self._judged(path, "bf16", [], {}, sound, sound)
        yield from self._judged(path, "bf16", ["a_float16_cache"], {"overflow": int(name.split(".")[1])}, trace, sound)

    def _judged(
        self,
        path: Path,
        type_name: str,
        names: Sequence[str],
        planted: dict[str, int | None],
        trace: EngineTrace,
        sound: EngineTrace,
        declared: Mapping[str, str] = {},
        showing: set[str] | None = None,
    ) -> Iterator[Case]:
        """Verifies a trace with each set of taps. If `showing` is given, it names the taps where the fault shows."""
        for label, roles in _TAP_SETS.items():
            taps = {tap: values for tap, values in trace.items() if roles is None or role_of(tap) in roles}
            write_trace(written := self._folder / "trace.safetensors", spread_ids(VOCABULARY, TOKENS), taps, **declared)
            result = _verified(path, None, written)
            observable = any(_differs(x, sound[tap]) if showing is None else tap in showing for tap, x in taps.items())
            case = self._case(type_name, label, names, planted, result, "engine", observable)
            yield replace(case, precision=declared.get("precision", "float32"))

    def _case(
        self,
        type_name: str,
        seen_by: str,
        names: Sequence[str],
        planted: dict[str, int | None],
        result: CheckResult,
        blame: str,
        observable: bool = True,
    ) -> Case:
        return Case(
            family=self._family,
            type=type_name,
            seen_by=seen_by,
            planter=" and ".join(names),
            planted={cause: None if layer == NOWHERE else layer for cause, layer in planted.items()},
            observable=observable,
            verdict=result.verdict,
            found=[
                (each.cause, 0 if (each.tap or "").startswith("embed_") else each.layer) for each in result.findings
            ],
            wrongly_blamed=any(each.blame != blame for each in result.findings),
        )

    def _draft(self) -> Draft:
        return Draft.of(self._exact, self._source, self._folder, self._random)

    def _bench(self, path: Path) -> Bench:
        return Bench(open_model(self._source), open_model(path), self._random)

    def _trace(self, bench: Bench) -> EngineTrace:
        return bench.engine.trace(spread_ids(VOCABULARY, TOKENS))

    def _file(self, draft: Draft, type_name: str, name: str = "planted.gguf") -> Path:
        exact, rounded, path = (self._folder / each for each in ("draft.gguf", "rounded.gguf", name))
        # The quantizer refuses some wrong settings, so it is given the right ones.
        write_gguf(exact, read_gguf(self._exact.path).fields, draft.pending())
        self._quantizer.write(Quantization(exact, rounded, file_type(type_name)))
        tensors = [PendingTensor.copy_of(key, each) for key, each in read_gguf(rounded).tensors.items()]
        write_gguf(path, {key: typed(value) for key, value in draft.keys.items()}, tensors)
        with path.open("r+b") as file:
            for tensor in (read_gguf(path).tensors[each] for each in draft.spoiled):
                # All ones is NaN in every float type, and so in whichever bytes hold the block's scale.
                block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[tensor.type]][1]
                file.seek(tensor.offset + tensor.nbytes - block_bytes)
                file.write(b"\xff" * block_bytes)
        return path


def _verified(path: Path, source: Path | None, engine: str | Path) -> CheckResult:
    settings = settings_for("verify", {"path": path, "source": source, "engine": engine})
    return settings.check.run(resolve(settings))


def _unexpected_warnings(result: CheckResult) -> list[Finding]:
    return [each for each in result.warnings if not (each.blame == "engine" and _is_known_limit(each))]


def _is_known_limit(warning: Finding) -> bool:
    """llama.cpp splits some built-in texts in its own way, and gives the norm in GLM-5's indexer no epsilon."""
    is_in_indexer = role_of(warning.tap or "") == "index_k_norm"
    return warning.cause == "pretokenizer" or (warning.cause == "norm_epsilon" and is_in_indexer)


def _differs(values: Array, sound: Array) -> bool:
    if not np.array_equal(np.isfinite(values), np.isfinite(sound)):
        return True
    ours, theirs = (np.nan_to_num(each, neginf=0).astype(np.float64) for each in (values, sound))
    least = threshold("contract.observable") * np.linalg.norm(theirs, axis=-1)
    return bool((np.linalg.norm(ours - theirs, axis=-1) > least).any())


def _stands_out(values: Array, sound: Array, rounded: Array) -> bool:
    if not np.array_equal(np.isfinite(values), np.isfinite(sound)):
        return True
    ours, theirs, noisy = (np.nan_to_num(each, neginf=0).astype(np.float64) for each in (values, sound, rounded))
    change, noise = (np.median(np.linalg.norm(each - theirs, axis=-1)) for each in (ours, noisy))
    # An engine's first steps may happen to round nothing, though it declares that they do.
    least = np.median(np.linalg.norm(theirs, axis=-1)) * step_profile("bfloat16").limit / STEP_SIGMAS
    return bool(change > threshold("contract.observable_in_noise") * max(noise, least))
