"""Measures what each type costs in each tensor, spends the size where it buys most, and checks the result."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from logitproof.engines.llamacpp.process import require_llamacpp
from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.engines.llamacpp.requests import Quantization
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.passes import require_memory, streamed_pass
from logitproof.errors import InputError
from logitproof.formats.files import replacing
from logitproof.formats.importance import fitted_to, read_importance, write_importance
from logitproof.formats.stored import Array
from logitproof.formats.tensor_types import FILE_TYPE_NAMES, FILE_TYPES
from logitproof.graph.operators import Product
from logitproof.locations import user_path
from logitproof.model.model import NativeModel, open_model
from logitproof.model.subject import Subject
from logitproof.publish.baseline import Baseline, Loss, PooledBaseline
from logitproof.publish.chunks import USUAL_CONTEXT, cut, read_long_text, tokenize
from logitproof.publish.convert import write_exact
from logitproof.publish.predictions import in_llamacpp, in_reference, is_encoder
from logitproof.publish.quantize.allocation import Offer, allocate
from logitproof.publish.quantize.options import is_quantizable, stored_bytes, type_options, worth_pricing
from logitproof.publish.quantize.pricing import Prices
from logitproof.publish.quantize.sensitivity import SensitivityMeter
from logitproof.publish.settings import CALIBRATION_TEXT, QUALITY_TEXT, QuantizeSettings
from logitproof.results.result import CheckResult
from logitproof.verify.devices import trusted_device
from logitproof.verify.verify import verify_stored

# The quantizer adds a few keys to the header.
_ADDED_HEADER_BYTES = 192
_HELD_OUT_EVERY = 4


@dataclass(frozen=True)
class _MeasuredFile:
    file: NativeModel
    loss: Loss

    @property
    def bytes(self) -> int:
        return self.file.path.stat().st_size

    @property
    def types(self) -> dict[str, str]:
        return {name: tensor.type for name, tensor in self.file.header.tensors.items()}


def quantize(subject: Subject, settings: QuantizeSettings) -> CheckResult:
    require_llamacpp("quantize")
    source, device = subject.model, trusted_device(settings.device, subject.model, memory=settings.memory)
    context = min(USUAL_CONTEXT, source.graph.context_length)
    require_memory(source.graph, (context,), device)
    with ExitStack() as stack:
        # No output appears unless all are whole.
        outputs = {key: stack.enter_context(replacing(path, source.files)) for key, path in settings.written().items()}
        folder, quantizer = outputs["out"].parent, stack.enter_context(Quantizer())
        folder = folder / f"{outputs['out'].name[:8]}.work"
        folder.mkdir()
        exact, limits = _exact_file(source, folder / "exact.gguf")
        fitted, held_out = _chunks(exact, settings, context)
        prices = _prices(exact, fitted, settings, device, quantizer)
        offers, request = prices.offers(), Quantization(exact.path, folder / "preset.gguf", 0, prices.importance)

        predictions = in_reference(exact, held_out, device)
        vocab_size = exact.graph.vocab_size
        baseline = (
            PooledBaseline(predictions) if is_encoder(exact) else Baseline(predictions, held_out, vocab_size, folder)
        )

        def made(request: Quantization, label: str) -> _MeasuredFile:
            quantizer.write(request)
            return _MeasuredFile(file := open_model(request.target), baseline.loss(in_llamacpp(file, held_out), label))

        preset = (
            made(replace(request, file_type=FILE_TYPES[settings.like]), "Running the preset") if settings.like else None
        )
        budget = _tensor_bytes(preset.file) if preset else (settings.size or 0) - _header_bytes(exact)
        chosen = allocate(offers, budget)
        types = {name: offer.type for name, offer in chosen.items()}
        kind = FILE_TYPES[settings.like] if settings.like else _nearest_preset(chosen)
        request = replace(request, target=folder / "recipe.gguf", file_type=kind, types=_patterns(exact, types))
        own = made(request, "Running the recipe")
        assert own.types == types, "llama.cpp did not give the tensors the types that it was told"

        best = preset if preset and preset.loss.mean < own.loss.mean else own
        result = verify_stored(replace(subject, model=best.file, source=source))
        result = _reported(result, settings, own, preset, best, offers, prices)
        notes = [
            f"The costs were fitted on {fitted.size:,} tokens, and measured in llama.cpp on {held_out.size:,} others.",
            *(f"No GGUF can describe this model exactly. {limit}" for limit in limits),
        ]
        if "recipe" in outputs:
            lines = (f"{pattern}={name.lower()}\n" for pattern, name in _patterns(exact, best.types).items())
            outputs["recipe"].write_text("".join(lines), encoding="utf-8")
            notes.append(
                "To get the same types from llama.cpp, run: llama-quantize --imatrix IMATRIX --tensor-type-file RECIPE "
                f"IN.gguf OUT.gguf {FILE_TYPE_NAMES[kind]}. --save-imatrix writes that IMATRIX."
            )
        if "save_imatrix" in outputs:
            dataset = "text" if settings.text else "logitproof's built-in text"
            write_importance(outputs["save_imatrix"], prices.inputs, dataset, fitted.shape)
        best.file.path.replace(outputs["out"])
    result.overview = notes + (result.overview or [])
    result.summary[:0] = notes
    result.outputs = list(settings.written().values())
    return result


def _exact_file(source: NativeModel, path: Path) -> tuple[NativeModel, list[str]]:
    """Returns the GGUF that will be quantized, and notes on where it must differ from the source."""
    if not source.gguf:
        limits = write_exact(source, path)
        return open_model(path), limits
    if source.gguf.adaptation:
        raise InputError(
            f"{source.path} is in Ollama's dialect, which llama.cpp does not quantize; give its checkpoint"
        )
    return source, []


def _chunks(exact: NativeModel, settings: QuantizeSettings, context: int) -> tuple[Array, Array]:
    """Returns the chunks that the costs are fitted on, and those that the result is measured on."""

    def chunks_of(path: Path, least: int = 1) -> Array:
        return cut(*tokenize(exact.header, read_long_text(path)), context, path, least)

    if settings.text is None:
        return chunks_of(CALIBRATION_TEXT)[: settings.chunks], chunks_of(QUALITY_TEXT)[: settings.chunks]
    every = chunks_of(user_path(settings.text), least=2)
    # Both parts come from all over the text.
    most = settings.chunks + -(-settings.chunks // (_HELD_OUT_EVERY - 1))
    every = every[np.linspace(0, len(every) - 1, min(most, len(every))).round().astype(int)]
    is_held_out = np.arange(len(every)) % _HELD_OUT_EVERY == 1
    return every[~is_held_out][: settings.chunks], every[is_held_out]


def _prices(
    exact: NativeModel, chunks: Array, settings: QuantizeSettings, device: Device, quantizer: Quantizer
) -> Prices:
    """Measures the cost of each type in each tensor. A size that cannot be reached is refused before any pass."""
    tensors, given = exact.header.tensors, settings.imatrix and user_path(settings.imatrix)
    importance = fitted_to(exact.header, read_importance(given), given) if given else None
    with_importance = _multiplied(exact) if importance is None else importance
    options = {name: type_options(each, with_importance) for name, each in tensors.items()}

    def least(options: Mapping[str, list[str]]) -> int:
        return _header_bytes(exact) + sum(stored_bytes(tensors[name], own[0]) for name, own in options.items())

    if settings.size and settings.size < least(options):
        raise InputError(f"no mix of types fits in {settings.size:,} bytes; the least size is {least(options)}")
    weights = sum(math.prod(each.shape) for each in tensors.values())
    # A preset's name gives its least bits for a weight.
    mean_bits = 8 * settings.size / weights if settings.size else int(re.findall(r"\d", settings.like or "")[0]) + 0.5
    fewer = {name: worth_pricing(own, mean_bits) for name, own in options.items()}
    options = options if settings.size and settings.size < least(fewer) else fewer
    prices = Prices(exact, options, quantizer, importance, len(chunks) if is_encoder(exact) else chunks.size)
    with streamed_pass(exact, list(chunks), device) as passing:
        passing.forward(keep=True)
        meter = SensitivityMeter(exact.weights)
        passing.backward(lambda: prices.add(meter.take()), weight_observer=meter)
    return prices


def _multiplied(model: NativeModel) -> set[str]:
    """Returns the names of the tensors whose inputs the backward pass sees."""
    graph, reached = model.graph, {model.graph.output}
    for step in reversed(graph.steps):
        if step.tap in reached and not step.op.gives_numbers:
            reached.update(step.inputs)
    products = (graph[tap] for tap in graph.ops(Product) if tap in reached)
    return {model.weights.lazy[name].stored.name for step in products for name in step.unbiased_weights}


def _tensor_bytes(model: NativeModel) -> int:
    return sum(stored_bytes(each, each.type) for each in model.header.tensors.values())


def _header_bytes(model: NativeModel) -> int:
    return sum(path.stat().st_size for path in model.files) - _tensor_bytes(model) + _ADDED_HEADER_BYTES


def _patterns(model: NativeModel, types: Mapping[str, str]) -> dict[str, str]:
    """llama.cpp searches a tensor's name for each pattern, so `output.weight` must not match `attn_output.weight`."""
    return {f"^{re.escape(name)}$": types[name] for name, each in model.header.tensors.items() if is_quantizable(each)}


def _nearest_preset(chosen: Mapping[str, Offer]) -> int:
    """A file must declare a preset. Returns that of the quantized type which takes the most bytes."""
    sizes: Counter[int] = Counter()
    for offer in (each for each in chosen.values() if "Q" in each.type):
        sizes[FILE_TYPES.get(offer.type) or FILE_TYPES[f"{offer.type}_M"]] += offer.bytes
    return sizes.most_common(1)[0][0] if sizes else FILE_TYPES["Q8_0"]


def _reported(
    verified: CheckResult,
    settings: QuantizeSettings,
    own: _MeasuredFile,
    preset: _MeasuredFile | None,
    best: _MeasuredFile,
    offers: Mapping[str, list[Offer]],
    prices: Prices,
) -> CheckResult:
    key, measure = ("cosine_distance", "cosine distance") if is_encoder(best.file) else ("kl", "mean KL")
    types = best.types
    costs = {name: {each.type: each.cost for each in offers[name]} for name in types if prices.is_measured(name)}
    tensors = [
        {"name": name, "type": types[name], "cost": own.get(types[name]), "costs": own} for name, own in costs.items()
    ]
    is_priced = all(types[name] in own for name, own in costs.items())
    figures: dict[str, Any] = {
        "bytes": best.bytes,
        f"predicted_{key}": sum(own[types[name]] for name, own in costs.items()) if is_priced else None,
        key: best.loss.mean,
    }
    headline = f"wrote {best.bytes / 1e6:,.1f} MB with {measure} {best.loss.mean:.3g}"
    if preset:
        figures |= {"preset_bytes": preset.bytes, f"preset_{key}": preset.loss.mean, f"recipe_{key}": own.loss.mean}
        if best is preset:
            headline += f": the preset {settings.like} itself, which beat the recipe's {own.loss.mean:.3g}"
        else:
            headline += f", where {settings.like} has {preset.loss.mean:.3g} at {preset.bytes / 1e6:,.1f} MB"
    counts = Counter(types.values())
    assumed = [name for name in types if len(offers[name]) > 1 and name not in costs]
    notes = {
        f"No token reached {prices.unreached_experts:,} of the experts' matrices, so their columns count alike. "
        "A longer --text may reach them.": prices.unreached_experts,
        f"The cost of {len(assumed)} tensors, such as {min(assumed, default='')}, was assumed, because no gradient "
        "reaches them.": assumed,
    }
    verdict = verified.verdict if math.isfinite(best.loss.mean) else "fail"
    return replace(
        verified,
        headline=f"{headline}; file: {verdict}",
        verdict=verdict,
        table=[("type", "tensors"), *((name, str(count)) for name, count in counts.most_common())],
        overview=(overview := [note for note, applies in notes.items() if applies]),
        summary=[*overview, *verified.summary],
        metrics=verified.metrics | {name: value for name, value in figures.items() if value is not None},
        details={
            "kl": None,
            "predicted_kl": None,
            **figures,
            "types": types,
            "is_preset": best is preset,
            "tensors": tensors,
        },
    )
