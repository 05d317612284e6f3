"""Compares what a model of any family declares about its use: its context length, sampling and pooling."""

from logitproof.formats.thresholds import threshold
from logitproof.model.generic_family import UNLIMITED_CONTEXT
from logitproof.model.model import ModelFiles
from logitproof.model.pooling import GGUF_POOLINGS
from logitproof.results.causes import key_remedy
from logitproof.results.findings import Differences, finding
from logitproof.verify.file.sampling import compare_sampling
from logitproof.verify.file.weights.modules import compare_modules

_AS_IN_THE_SOURCE = "Give the checkpoint the source's value, in config.json or in its sentence-transformers files."


def compare_declared(source: ModelFiles, file: ModelFiles) -> Differences:
    """Compares a GGUF with its source."""
    differences = compare_context_and_pooling(source, file)
    differences.add(compare_modules(source, file))
    differences.add(compare_sampling(source, file))
    return differences


def compare_context_and_pooling(source: ModelFiles, file: ModelFiles) -> Differences:
    """The file may be a GGUF or a checkpoint."""

    def remedy(key: str, value: int | None) -> str:
        return key_remedy({f"{file.gguf.architecture}.{key}": value}) if file.gguf else _AS_IN_THE_SOURCE

    differences = Differences()
    wanted, found = source.extent.context_length, file.extent.context_length
    lengths = f"The context length is {found:,} tokens in the file and {wanted:,} in the source."
    if found < wanted < UNLIMITED_CONTEXT:
        differences.warn(finding("file", "context_length", lengths, remedy=remedy("context_length", wanted)))
        if found < threshold("coverage.least_context") and not source.gguf:
            differences.inconclusive(f"Positions from {found} on, which the file's context does not hold.")
    elif found > wanted:
        differences.summary.append(lengths)

    poolings = f"The pooling is {file.pooling or 'none'} in the file and {source.pooling or 'none'} in the source."
    if source.pooling == file.pooling:
        if file.pooling:
            differences.summary.append(f"Both pool the tokens' vectors by {file.pooling}.")
    elif source.pooling is None and not source.gguf:
        differences.skip(f"The file's pooling, {file.pooling}: no sentence-transformers file in the source names one.")
    elif source.pooling in (None, *GGUF_POOLINGS) or not file.gguf:
        mending = remedy("pooling_type", GGUF_POOLINGS.get(source.pooling or ""))
        differences.fail(finding("file", "pooling", poolings, remedy=mending))
    else:
        differences.fail(finding("engine", "pooling", poolings))
    return differences
