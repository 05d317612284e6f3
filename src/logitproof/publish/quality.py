"""Measures what each of some GGUF files loses against their source, in figures that others publish too."""

import math
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from logitproof.engines.llamacpp.runner import Runner
from logitproof.engines.probes import Probes
from logitproof.engines.streamed.device import Device
from logitproof.errors import EngineError, InputError
from logitproof.formats.scratch import scratch_folder
from logitproof.formats.sizes import readable_size
from logitproof.formats.stored import Array
from logitproof.locations import cache_folder
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.model.vocabulary import TEMPLATE_KEY
from logitproof.publish.baseline import Baseline, Loss
from logitproof.publish.chunks import USUAL_CONTEXT, cut, read_long_text, tokenize
from logitproof.publish.predictions import in_llamacpp, in_reference, in_transformers, is_encoder
from logitproof.publish.settings import QualitySettings
from logitproof.results.result import CheckResult
from logitproof.verify.devices import trusted_device
from logitproof.verify.file.tokenizer.comparison import compare_tokenizers

_RESAMPLES = 2000
_PERCENTILES = {"kl_median": 50, "kl_p90": 90, "kl_p99": 99, "kl_p999": 99.9, "kl_max": 100}
_COLUMNS = ("File", "Type", "Size", "Bits per weight", "Mean KL", "95% interval", "99th percentile", "Same top token")


def quality(source: ModelFiles, files: dict[str, ModelFiles], settings: QualitySettings) -> CheckResult:
    device = trusted_device(settings.device, source) if isinstance(source, NativeModel) else Device(settings.device)
    for file in files.values():
        _require_comparable(source, file)
        if settings.weights_only and source.gguf and not isinstance(file, NativeModel):
            raise InputError(
                f"{file.path} is of no native family; give its checkpoint as the source, or leave out --weights-only"
            )
    chunks, id_notes = _chunks(source, files, settings)
    doubts = {name: doubt for name, file in files.items() if (doubt := _tokenizer_doubt(name, source, file))}
    notes = [*doubts.values(), *id_notes]

    network_notes: list[str] = []

    def file_outputs(file: ModelFiles) -> Iterator[Array]:
        if not settings.weights_only:
            return in_llamacpp(file, chunks)
        if isinstance(file, NativeModel):
            return in_reference(file, chunks, device)
        return in_transformers(file, source, chunks, network_notes)

    outputs, runner = _source_outputs(source, chunks, device, weights_only=settings.weights_only)
    with scratch_folder(cache_folder()) as folder:
        baseline = Baseline(outputs, chunks, min(each.extent.vocab_size for each in files.values()), folder)
        rows = [
            _row(name, file, baseline.loss(file_outputs(file), f"Running file {number} of {len(files)}"))
            for number, (name, file) in enumerate(files.items(), 1)
        ]
    count, context = chunks.shape
    text = f"the text {settings.text_path.name}" if settings.text else "logitproof's built-in text"
    where = "float32, which leaves out llama.cpp's rounding of activations," if settings.weights_only else "llama.cpp"
    method = (
        f"Measured in {where} on {count} {'chunks' if count > 1 else 'chunk'} of {context} tokens of {text}, "
        f"counting the second half of each as llama-perplexity does. KL is in nats, against the source in {runner}, "
        f"whose perplexity is {baseline.perplexity:.5g}."
    )
    lowest, highest = min(row["kl"] for row in rows), max(row["kl"] for row in rows)
    result = CheckResult(
        headline=f"mean KL {lowest:.3g} to {highest:.3g} in {len(rows)} files" if rows[1:] else f"mean KL {lowest:.3g}",
        table=[(*_COLUMNS, "Perplexity"), *map(_listed, rows)],
        summary=[method, *notes, *network_notes],
        metrics={"source_perplexity": baseline.perplexity, "chunks": count, "max_kl": highest},
        details={"source_perplexity": baseline.perplexity, "context": context, "chunks": count, "files": rows},
    )
    if count == 1:
        result.summary.append("An interval needs more than one chunk.")
    if (limit := settings.max_kl) is not None:
        over = [row["name"] for row in rows if row["kl"] > limit]
        # Equal predictions for equal ids say nothing of a file that gives a text other ids.
        result.verdict = "fail" if over else "inconclusive" if notes else "pass"
        result.inconclusive_because = notes[0] if result.verdict == "inconclusive" else None
        result.headline += f"; over the limit of {limit:g}: {', '.join(over) or 'none'}"
        for row in rows:
            is_doubted = row["name"] in doubts or id_notes
            row["verdict"] = "fail" if row["name"] in over else "inconclusive" if is_doubted else "pass"
    return result


def _require_comparable(source: ModelFiles, file: ModelFiles) -> None:
    """Also loads the file, so that one which llama.cpp refuses does not wait for the others to run."""
    if file.gguf is None:
        raise InputError(f"{file.path} is a checkpoint; quality measures GGUF files against their --source")
    if is_encoder(file) or not file.extent.vocab_size or (file.pooling and not isinstance(file, NativeModel)):
        raise InputError(f"{file.path} does not predict tokens, so it has neither KL nor perplexity")
    wanted, found = source.extent.vocab_size, file.extent.vocab_size
    if wanted < found or (source.gguf and wanted != found):
        raise InputError(f"{source.path} is another model than {file.path}: it has {wanted} tokens against {found}")
    with closing(Runner(file, "f16")) as runner:
        try:
            runner.start()
        except EngineError as error:
            raise InputError(f"{file.path}: {error}; `logitproof verify` names the cause") from error


def _tokenizer_doubt(name: str, source: ModelFiles, file: ModelFiles) -> str | None:
    """Returns a warning unless the file's tokenizer is known to be the source's. No chat is run, so none counts."""
    compared = compare_tokenizers(source, file, Probes([]))
    faults = (each.finding for each in compared.faults if not each.warning and each.finding.cause != "chat_template")
    if found := next(faults, None):
        return f"Warning: the tokenizer of {name} differs from the source's. {found.detail} Verify it."
    if unchecked := next((note for note in compared.needed if not note.startswith(TEMPLATE_KEY)), None):
        return f"Warning: the tokenizer of {name} may differ from the source's. Not checked: {unchecked}"
    return None


def _chunks(source: ModelFiles, files: dict[str, ModelFiles], settings: QualitySettings) -> tuple[Array, list[str]]:
    """Returns the chunks of token ids, and a note for each file that would tokenize the text differently."""
    longest = min(each.extent.context_length for each in (source, *files.values()))
    if (context := settings.context or min(USUAL_CONTEXT, longest)) > longest:
        raise InputError(f"a context of {context:,} tokens is more than the model's own of {longest:,}")
    text, most = read_long_text(settings.text_path), settings.chunks and settings.chunks * context
    (first, token_ids), *others = (
        (name, tokenize(each.gguf, text, most)) for name, each in (("the source", source), *files.items()) if each.gguf
    )
    notes = [
        f"Warning: {name} tokenizes the text differently from {first}, whose ids were run. Verify it."
        for name, own in others
        if own != token_ids
    ]
    return cut(*token_ids, context, settings.text_path), notes


def _source_outputs(
    source: ModelFiles, chunks: Array, device: Device, *, weights_only: bool
) -> tuple[Iterator[Array], str]:
    """Returns the source's outputs, and the name of what computes them."""
    if isinstance(source, NativeModel) and (device.is_cuda or weights_only or not source.gguf):
        return in_reference(source, chunks, device), "float32"
    if device.is_cuda:
        raise InputError(f"{source.path} is of no native family, so it runs only on the device cpu")
    if source.gguf:
        return in_llamacpp(source, chunks), "llama.cpp"
    return in_transformers(source, None, chunks, []), "float32"


def _row(name: str, file: ModelFiles, loss: Loss) -> dict[str, Any]:
    assert loss.same_top is not None
    tensors, by_chunk = file.header.tensors.values(), loss.distance.mean(axis=1)
    # The positions of one chunk are not independent, so whole chunks are resampled.
    means = np.random.default_rng(0).choice(by_chunk, (_RESAMPLES, len(by_chunk))).mean(axis=1)
    has_interval = len(by_chunk) > 1 and math.isfinite(loss.mean)
    return {
        "name": name,
        "type": file.header.file_type or max(tensors, key=lambda each: each.nbytes).type,
        "bytes": sum(path.stat().st_size for path in file.files),
        "bits_per_weight": 8 * sum(each.nbytes for each in tensors) / sum(math.prod(each.shape) for each in tensors),
        "kl": loss.mean,
        "kl_interval": np.quantile(means, [0.025, 0.975]).tolist() if has_interval else None,
        **{key: float(np.percentile(loss.distance, share, method="nearest")) for key, share in _PERCENTILES.items()},
        "same_top": float(loss.same_top.mean()),
        "perplexity": loss.perplexity,
    }


def _listed(row: dict[str, Any]) -> tuple[str, ...]:
    return (
        row["name"],
        row["type"],
        readable_size(row["bytes"]),
        f"{row['bits_per_weight']:.2f}",
        f"{row['kl']:.3g}",
        "{:.3g} to {:.3g}".format(*row["kl_interval"]) if row["kl_interval"] else "",
        f"{row['kl_p99']:.3g}",
        f"{row['same_top']:.1%}",
        f"{row['perplexity']:.5g}",
    )
