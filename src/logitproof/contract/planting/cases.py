"""Runs `verify` on each planted fault of one family, and on the same files and engine without any."""

import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, islice, product
from pathlib import Path
from random import Random

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from logitproof.contract.planting import in_calls, in_conversions, in_engines, in_files, in_layers, in_tokenizers
from logitproof.contract.planting.bench import TOKENS, Bench
from logitproof.contract.planting.checkpoints import write_checkpoint
from logitproof.contract.planting.configs import random_config
from logitproof.contract.planting.draft import NOWHERE, Draft, block_of
from logitproof.contract.planting.narrow_engines import NARROW_ENGINES
from logitproof.contract.verifying import verified, verified_on_general_path
from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.engines.llamacpp.requests import Quantization
from logitproof.engines.llamacpp.runner import Runner
from logitproof.engines.probes import spread_ids
from logitproof.errors import LogitproofError
from logitproof.families.tiny import CONTEXT, VOCABULARY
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
_GENERAL_PATH_TYPES = ("f32", "q8_0")
_TOKEN_IDS = spread_ids(VOCABULARY, TOKENS)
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
class Planting:
    """A GGUF, with the faults that were planted in it or in the engine that runs it."""

    path: Path
    type: str
    draft: Draft
    planters: list[str] = field(default_factory=list)
    causes: dict[str, int | None] = field(default_factory=dict)


def planted_files(model_type: str, seed: int) -> Iterator[Planting]:
    with tempfile.TemporaryDirectory() as folder, Quantizer() as quantizer:
        yield from _Trials(model_type, Random(f"{model_type} {seed}"), Path(folder), quantizer).planted_files()


def family_cases(model_type: str, seed: int) -> list[Case]:
    with tempfile.TemporaryDirectory() as folder, Quantizer() as quantizer:
        trials = _Trials(model_type, Random(f"{model_type} {seed}"), Path(folder), quantizer)
        return [*trials.in_files(), *trials.in_engines()]


def general_path_cases(model_type: str, seed: int, sample: int | None) -> list[Case]:
    with tempfile.TemporaryDirectory() as folder, Quantizer() as quantizer:
        return list(
            _Trials(model_type, Random(f"{model_type} {seed}"), Path(folder), quantizer).on_general_path(sample)
        )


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
            control = self._file(self._draft(), type_name)
            result = verified(control.path, self._source, "llamacpp")
            result.findings += _unexpected_warnings(result)
            yield case_of(self._family, control, "both legs", result, "file")
        for planted in self.planted_files():
            result = verified(planted.path, planted.draft.source, "none")
            # A fault that is reported only as a warning counts as missed, unless that is its right answer.
            if planted.draft.is_warning:
                result.findings += _unexpected_warnings(result)
            yield case_of(self._family, planted, "file leg", result, planted.draft.blame)

    def on_general_path(self, sample: int | None) -> Iterator[Case]:
        """Verifies a control, and every fault or a sample of them, in each type and against transformers."""
        drafts = self._planted_drafts(shuffled=True)
        possible = (each for each in drafts if None not in each[2].values())
        for draft, names, causes in chain([(self._draft(), [], {})], islice(possible, sample)):
            for type_name in _GENERAL_PATH_TYPES[1:] if draft.needs_quantizing else _GENERAL_PATH_TYPES:
                planted = replace(self._file(draft, type_name), planters=names, causes=causes)
                result = verified_on_general_path(planted.path, draft.source)
                if draft.is_warning or not names:
                    result.findings += _unexpected_warnings(result)
                case = case_of(self._family, planted, "transformers", result, draft.blame)
                yield replace(case, observable=not names or bool(result.findings) or self._is_observable(draft))

    def _is_observable(self, draft: Draft) -> bool:
        """A fault is unobservable if it only changes a model's keys or reorders weights, to no effect in llama.cpp."""
        sound = self._draft()
        stated = [key for key in {*draft.keys, *sound.keys} if key.startswith("tokenizer.") or "context_length" in key]
        if draft.source != sound.source or draft.spoiled or draft.tensors.keys() != sound.tensors.keys():
            return True
        if not all(np.array_equal(draft.keys.get(key, ()), sound.keys.get(key, ())) for key in stated):
            return True
        if not all(
            np.array_equal(np.sort(x, None), np.sort(sound.tensors[name], None)) for name, x in draft.tensors.items()
        ):
            return True
        try:
            return _differs(self._outputs(draft), self._outputs(sound))
        except LogitproofError:
            return True

    def _outputs(self, draft: Draft) -> Array:
        """Returns llama.cpp's logits, or its vector, on a prompt that fills the context."""
        path = self._file(draft, "f32", "observed.gguf").path
        with closing(Runner(replace(self._exact, path=path, files=(path,), gguf=read_gguf(path)), "f32")) as runner:
            if draft.is_encoder:
                runner.pool("mean", has_logits=False)
            return runner.logits(spread_ids(VOCABULARY, CONTEXT))

    def planted_files(self) -> Iterator[Planting]:
        """Yields a file for each fault that the family can have. Each file is overwritten by the next."""
        for draft, names, causes in self._planted_drafts(shuffled=False):
            types = [each for each in self._types if each[0] == "q" or not draft.needs_quantizing]
            type_name = self._random.choice(types)
            if None not in causes.values():
                yield replace(self._file(draft, type_name), planters=names, causes=causes)

    def _planted_drafts(self, *, shuffled: bool) -> Iterator[tuple[Draft, list[str], dict[str, int | None]]]:
        """Yields each draft with its planters, and the first block of each cause, or None if it cannot be planted."""
        of_text = {} if "logits" not in self._exact.graph else in_tokenizers.plants
        by_name = {**in_files.plants, **in_conversions.plants, **of_text}
        choices = [*([name] for name in by_name), ["another_epsilon", "some_rows_damaged"]]
        if of_text:
            choices.append(["another_splitting", "another_end_of_turn"])
        if shuffled:
            self._random.shuffle(choices)
        for names in choices:
            draft = self._draft()
            yield draft, names, {by_name[name][0]: by_name[name][1](draft) for name in names}

    def in_engines(self) -> Iterator[Case]:
        by_name = {**in_engines.plants, **in_layers.plants, **in_calls.plants}
        pairs = [["another_base", "a_matrix_scaled"], ["another_activation", "keys_and_values_exchanged"]]
        files = {name: self._file(self._draft(), name, f"{name}.gguf") for name in self._types}
        sound = {name: _trace(self._bench(file)) for name, file in files.items()}
        rounded: dict[tuple[str, str], EngineTrace] = {}
        for type_name, file in files.items():
            yield from self._judged(file, sound[type_name])
        # Each engine that rounds takes one float file and one quantized one.
        floats, quantized = [x for x in self._types if x[0] != "q"], [x for x in self._types if x[0] == "q"]
        narrow_types = [self._random.choice(floats), self._random.choice(quantized)]
        for type_name, precision in product(narrow_types, NARROW_ENGINES):
            bench = self._bench(files[type_name])
            with bench.patches:
                NARROW_ENGINES[precision](bench)
                trace = rounded[type_name, precision] = _trace(bench)
            yield from self._judged(files[type_name], trace, declared={"precision": precision})
        for names in [*([name] for name in by_name), *pairs]:
            type_name, precision = self._random.choice(self._types), self._random.choice(list(NARROW_ENGINES))
            bench, exact = self._bench(files[type_name]), sound[type_name]
            # Of a pair, it is not known which fault stands out from the rounding.
            is_also_narrow = type_name in narrow_types and len(names) == 1
            with bench.patches:
                causes = {by_name[name][0]: by_name[name][1](bench) for name in names}
                if None in causes.values():
                    continue
                trace = _trace(bench)
                if is_also_narrow:
                    NARROW_ENGINES[precision](bench)
                    narrow = _trace(bench)
            planted = replace(files[type_name], planters=names, causes=causes)
            yield from self._judged(planted, trace, _differing(trace, exact), bench.declared)
            if is_also_narrow:
                noisy = rounded[type_name, precision]
                showing = {tap for tap in trace if _stands_out(trace[tap], exact[tap], noisy[tap])}
                yield from self._judged(planted, narrow, showing, bench.declared | {"precision": precision})
        yield from self._overflow()

    def _overflow(self) -> Iterator[Case]:
        draft = self._draft()
        name = draft.pick(r"blk\.\d+\.attn_v\.weight") or draft.pick(r"blk\.\d+\.attn_qkv\.weight")
        if name is None:
            return
        draft.tensors[name][-1] *= 1e6
        file = self._file(draft, "bf16")
        sound, bench = _trace(self._bench(file)), self._bench(file)
        with bench.patches:
            in_engines.a_float16_cache(bench)
            trace = _trace(bench)
        yield from self._judged(file, sound)
        planted = replace(file, planters=["a_float16_cache"], causes={"overflow": block_of(name)})
        yield from self._judged(planted, trace, _differing(trace, sound))

    def _judged(
        self, planted: Planting, trace: EngineTrace, showing: Collection[str] = (), declared: Mapping[str, str] = {}
    ) -> Iterator[Case]:
        """Verifies a trace with each set of taps. `showing` names the taps in which the fault shows."""
        for label, roles in _TAP_SETS.items():
            taps = {tap: values for tap, values in trace.items() if roles is None or role_of(tap) in roles}
            write_trace(written := self._folder / "trace.safetensors", _TOKEN_IDS, taps, **declared)
            case = case_of(self._family, planted, label, verified(planted.path, None, written), "engine")
            observable = any(tap in showing for tap in taps)
            yield replace(case, observable=observable, precision=declared.get("precision", "float32"))

    def _draft(self) -> Draft:
        return Draft.of(self._exact, self._source, self._folder, self._random)

    def _bench(self, file: Planting) -> Bench:
        return Bench(open_model(self._source), open_model(file.path), self._random)

    def _file(self, draft: Draft, type_name: str, name: str = "planted.gguf") -> Planting:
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
        return Planting(path, type_name, draft)


def case_of(family: str, planted: Planting, seen_by: str, result: CheckResult, blame: str) -> Case:
    return Case(
        family=family,
        type=planted.type,
        seen_by=seen_by,
        planter=" and ".join(planted.planters),
        planted={cause: None if layer == NOWHERE else layer for cause, layer in planted.causes.items()},
        observable=True,
        verdict=result.verdict,
        found=[(each.cause, 0 if (each.tap or "").startswith("embed_") else each.layer) for each in result.findings],
        wrongly_blamed=any(each.blame != blame for each in result.findings),
    )


def _trace(bench: Bench) -> EngineTrace:
    return bench.engine.trace(_TOKEN_IDS)


def _unexpected_warnings(result: CheckResult) -> list[Finding]:
    return [each for each in result.warnings if not (each.blame == "engine" and _is_known_limit(each))]


def _is_known_limit(warning: Finding) -> bool:
    """llama.cpp splits some built-in texts in its own way, and gives the norm in GLM-5's indexer no epsilon."""
    is_in_indexer = role_of(warning.tap or "") == "index_k_norm" or "indexer.k_norm" in warning.detail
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


def _differing(trace: EngineTrace, sound: EngineTrace) -> set[str]:
    return {tap for tap in trace if _differs(trace[tap], sound[tap])}
