"""Verifies an adapter's GGUF against the PEFT folder that it was converted from.

Each side's update is compared as a whole, so it does not matter how its factors were split or scaled.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from gguf import GGUFValueType, Keys

from logitproof.engines.registry import BackendSettings
from logitproof.errors import InputError
from logitproof.formats.adapter_config import base_folder
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.merged_tensors import Factor, MergedTensor, Update, is_merged
from logitproof.formats.safetensors_reader import config_changes
from logitproof.formats.stored import Array, StoredTensor, is_decodable
from logitproof.formats.thresholds import threshold
from logitproof.graph.weights import Weight
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.model.subject import GenericSubject
from logitproof.results.findings import finding
from logitproof.verify.file.weights.learned.sources import EMBEDDING, Sources
from logitproof.verify.file.weights.merge_rounding import base_rows
from logitproof.verify.file.weights.suspects import Suspect, weight_faults
from logitproof.verify.legs import LegReport, Legs
from logitproof.verify.tolerances import weight_profile

_ALPHA, _FACTORS = Keys.Adapter.LORA_ALPHA, (".lora_a", ".lora_b")
_READ_ELEMENTS = 2**20
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
_MERGE = "If converting again gives the same file, merge instead: `logitproof convert ADAPTER` writes the whole model."


@dataclass(frozen=True)
class _BaseTensor:
    """Describes a tensor of the base's GGUF."""

    shape: tuple[int, ...]
    weights: Mapping[str, Weight]
    """These are the source's merged weights that it holds."""


def adapter_legs(subject: GenericSubject, backend: BackendSettings) -> Legs:
    file, source, report = subject.model.header, subject.source, LegReport()
    assert source
    if backend.is_external:
        raise InputError(f"{subject.model.path} is an adapter; to judge an engine, verify the adapter's folder with it")
    _judge_keys(file, source, report)
    if not report.faults:
        _judge_updates(subject.model, source, report)
    report.skip(f"The GGUF that it is applied to: verify that against the base, {base_folder(source.path).name}.")
    if any(path.parent == source.path and path.name.startswith("tokenizer") for path in source.files):
        report.skip("The adapter's own tokenizer and chat template: llama.cpp takes those from the base's GGUF.")
    return Legs(report, LegReport(not_checked=["The engine: an adapter does not run by itself."], judged=False))


def _judge_keys(file: GGUFFile, source: ModelFiles, report: LegReport) -> None:
    wanted = {Keys.Adapter.TYPE: "lora", Keys.Adapter.ALORA_INVOCATION_TOKENS: None}
    if isinstance(source, NativeModel):
        wanted[Keys.General.ARCHITECTURE] = source.family.architecture
    else:
        report.skip(f"Whether the base's GGUF has this file's architecture, {file.architecture!r}.")
    if "vocab_size" in config_changes(source.path):
        detail = "The adapter resizes the embedding, which an adapter's GGUF cannot hold."
        report.fail(finding("file", "tensor_missing", detail, remedy=_MERGE))
    problems = [
        f"{key} should be {x!r}" if x else f"{key} is set" for key, x in wanted.items() if file.metadata.get(key) != x
    ]
    alpha = file.fields.get(_ALPHA)
    if alpha and not (alpha.type == GGUFValueType.FLOAT32 and math.isfinite(alpha.value)):
        problems.append(f"{_ALPHA} should be a finite float32")
    for problem in problems:
        report.fail(finding("file", "metadata", f"The key {problem}.", remedy="Convert the adapter again."))


def _judge_updates(model: ModelFiles, source: ModelFiles, report: LegReport) -> None:
    file, targets = model.header, _targets(source, model)
    names = dict.fromkeys(name[: -len(_FACTORS[0])] for name in file.tensors if name.endswith(_FACTORS))
    # llama.cpp skips a norm's weights, which the converter copies, and refuses any other tensor.
    suspects = [
        Suspect.by_name(name, "metadata", "It is no factor of an update, so llama.cpp refuses the adapter.")
        for name in file.tensors
        if not name.endswith((*_FACTORS, "_norm.weight"))
    ]
    gains: dict[str, float] = {}
    for name, target in targets.items():
        if name in names:
            suspects += _compare(name, target, file, source, gains)
        elif any(is_merged(each.stored) and _is_changed(each) for each in target.weights.values()):
            evidence = "The adapter changes it, and the file has no update for it that llama.cpp would apply."
            suspects.append(Suspect.by_name(name, "tensor_missing", evidence))
    strange = "The base has no such tensor, so llama.cpp refuses the adapter."
    suspects += [Suspect.by_name(name, "metadata", strange) for name in names if name not in targets]
    if not isinstance(source, NativeModel) and (doubts := [x for x in suspects if x.cause != "tensor_scaled"]):
        report.inconclusive(
            f"{len(doubts)} tensors, such as {doubts[0].tensor}, which differ from the adapter's or have no partner: "
            "without built-in steps, it is not known how the converter rearranges them."
        )
        suspects = [each for each in suspects if each not in doubts]
    for fault in weight_faults(suspects, source.extent):
        remedy = _alpha_remedy(file, gains) if fault.finding.cause == "tensor_scaled" else None
        usual = f"Convert the adapter again. {_MERGE}"
        report.faults.append(replace(fault, finding=replace(fault.finding, remedy=remedy or usual)))
    report.metrics |= {"file.tensors": len(names), "file.tensors_differing": len({each.tensor for each in suspects})}
    report.summary.append(f"{len(names)} updates were compared with the adapter's, as llama.cpp scales them.")


def _targets(source: ModelFiles, model: ModelFiles) -> dict[str, _BaseTensor]:
    """Without built-in steps, the `gguf` package's table of names says where the converter puts a tensor."""
    if isinstance(source, NativeModel):
        weights = source.all_weights()
        stacks = source.gguf_map.stacks_of(weights).items()
        return {name: _BaseTensor(x.shape, {each: weights[each] for each in x.members}) for name, x in stacks}
    sources, targets = Sources(source, replace(model, extent=source.extent)), dict[str, _BaseTensor]()
    for name, tensor in sources.tensors.items():
        wanted = sources.expected_names.get(name, name)
        targets[name if wanted in targets else wanted] = _BaseTensor(tensor.shape, {name: Weight(tensor)})
    return targets


def _is_changed(weight: Weight) -> bool:
    return any((weight.rows(rows) != base_rows(weight, rows)).any() for rows in weight.slabs(_READ_ELEMENTS))


def _compare(
    name: str, target: _BaseTensor, file: GGUFFile, source: ModelFiles, gains: dict[str, float]
) -> Iterator[Suspect]:
    """Yields what is wrong with one tensor's update, and notes in `gains` how many times it holds the adapter's."""
    a, b = (file.tensors.get(name + ending) for ending in _FACTORS)
    if not (a and b):
        yield Suspect.by_name(name, "tensor_missing", "One of its two factors is absent.")
        return
    if not (update := _update(name, a, b, target.shape, file.metadata.get(_ALPHA, 0))):
        evidence = f"Its factors, {a.type} {a.shape} and {b.type} {b.shape}, do not fit its shape {target.shape}."
        yield Suspect.by_name(name, "metadata", evidence)
        return
    found = dict.fromkeys(target.weights, Weight(update))
    if isinstance(source, NativeModel):
        found = source.gguf_map.stacks_of(target.weights)[name].split(update)
    rounding = threshold("merge.factor_roundings") * sum(weight_profile(x.type, False)[1].row_limit for x in (a, b))
    rounding = max(rounding, threshold("merge.least_factor_error"))
    for own_name, weight in target.weights.items():
        products = np.concatenate([_by_row(weight, found[own_name], x) for x in weight.slabs(_READ_ELEMENTS)], axis=1)
        if cause := _cause(products, rounding, weight.shape[-1] * _underflow(update)):
            yield Suspect.by_name(name, *cause)
        if products[1].any():
            gains[own_name] = float(1 + products[2].sum() / products[1].sum())


def _update(name: str, a: StoredTensor, b: StoredTensor, shape: tuple[int, ...], alpha: float) -> MergedTensor | None:
    """Returns what llama.cpp adds to a tensor of this shape, or None if the factors do not fit it."""
    if not (2 <= len(shape) == len(a.shape) == len(b.shape) and is_decodable(a.type) and is_decodable(b.type)):
        return None
    *stack, height, width = shape
    rank, updates = b.shape[-1], []
    # llama.cpp leaves an update unscaled if alpha is 0 or absent.
    scale = alpha / rank if alpha else 1
    if name == EMBEDDING and (a.shape, b.shape) == ((height, rank), (width, rank)):
        updates = [Update(Factor(a), Factor(b, transposed=True), scale)]
    elif name != EMBEDDING and (a.shape, b.shape) == ((*stack, rank, width), (*stack, height, rank)):
        for number in range(math.prod(stack)):
            left, right = b.part(number * height, height), a.part(number * rank, rank)
            updates.append(Update(Factor(left), Factor(right), scale, number * height))
    described = (name, "F32", shape, a.path, 0, 4 * math.prod(shape))
    return MergedTensor(*described, start=None, updates=tuple(updates)) if updates else None


def _underflow(update: MergedTensor) -> float:
    """Returns the mean square of the error that a factor's smallest values can cause in an element of the update."""
    first = update.updates[0]
    assert first.left
    lost = weight_profile(first.left.stored.type, False)[1].underflow * first.scale
    return float(lost**2 * np.square(first.right.values()).sum(axis=0).mean())


@np.errstate(all="ignore")
def _by_row(source: Weight, found: Weight, rows: slice) -> Array:
    """Returns four sums for each row: weight squared, update squared, update times error, and error squared."""
    merged = source.rows(rows).astype(np.float64)
    update = merged - base_rows(source, rows)
    error = found.rows(rows) - update
    return np.array([np.vecdot(x, y) for x, y in ((merged, merged), (update, update), (update, error), (error, error))])


@np.errstate(all="ignore")
def _cause(products: Array, rounding: float, underflow: float) -> tuple[str, str] | None:
    size, energy, along, error = products
    if not np.isfinite(error).all():
        return "nonfinite", "Its update holds NaN or infinity."

    def rows_over(gain: float) -> int:
        rest = error - 2 * (gain - 1) * along + (gain - 1) ** 2 * energy
        # The source's update is known only as the difference of two float32 weights.
        allowed = rounding * np.sqrt(energy) + _FLOAT32_EPSILON * np.sqrt(size)
        return int((rest > gain**2 * allowed**2 + 4 * underflow).sum())

    gain = float(1 + along.sum() / energy.sum()) if energy.any() else 1
    if not (over := rows_over(1)):
        return None
    if energy.any() and not rows_over(gain):
        return "tensor_scaled", f"llama.cpp would add {gain:.4g} times the adapter's update."
    if over < threshold("weights.most_damaged") * len(error):
        return "tensor_corrupt", f"Its update differs from the adapter's in {over} of {len(error)} rows."
    lengths = [np.sqrt(np.sort(np.maximum(each, 0))) for each in (error + 2 * along + energy, energy)]
    if np.abs(lengths[0] - lengths[1]).max() <= rounding * lengths[1].max() + _FLOAT32_EPSILON * np.sqrt(size.max()):
        return "unknown", "Its update has the adapter's rows in another order, as when Q and K are not permuted."
    return "unknown", "Its update is not the adapter's, so it was probably converted from another one."


def _alpha_remedy(file: GGUFFile, gains: Mapping[str, float]) -> str:
    """The converter copies lora_alpha, and ignores use_rslora and the patterns. One key can mend only one scale."""
    alpha, values = file.metadata.get(_ALPHA), np.array(list(gains.values()))
    if not alpha or not values.all() or np.ptp(values) > threshold("merge.least_bias") * np.abs(values).max():
        return f"Convert the adapter again. {_MERGE}"
    return f"Set {_ALPHA} to {float(f'{alpha / np.median(values):.6g}')}."
