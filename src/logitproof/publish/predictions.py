"""Runs a model on chunks of text. Each function gives the logits at the counted positions, a few rows at a time.

An encoder gives each chunk's pooled vector instead.
"""

from collections.abc import Iterator
from contextlib import closing

from logitproof.engines.feeds import Feed
from logitproof.engines.llamacpp.runner import Runner
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.passes import streamed_outputs
from logitproof.formats.stored import Array, slices
from logitproof.graph.operators import Pool
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.publish.chunks import counted_positions

_TOKENS_IN_A_CALL = 256
_TOKENS_IN_A_PASS = 2**14


def is_encoder(model: ModelFiles) -> bool:
    return isinstance(model, NativeModel) and "logits" not in model.graph


def in_llamacpp(model: ModelFiles, chunks: Array) -> Iterator[Array]:
    """Runs llama.cpp with the float16 cache and the kernels that its programs use by default."""
    context = chunks.shape[1]
    counted, step = range(context)[counted_positions(context)], min(context, _TOKENS_IN_A_CALL)
    with closing(Runner(model, "f16")) as runner:
        if isinstance(model, NativeModel) and is_encoder(model):
            runner.pool(model.graph.ops(Pool)["pooled"].kind, has_logits=False)
            step = context
        for chunk in chunks.tolist():
            runner.empty_context(context, Feed(chunks=(step,), defaults=True))
            for first in range(0, context, step):
                rows = [at - first for at in range(first, first + step) if at in counted]
                if len(outputs := runner.decode([chunk[first : first + step]], first, rows=rows, drops_rows=True)):
                    yield outputs


def in_reference(model: NativeModel, chunks: Array, device: Device) -> Iterator[Array]:
    for part in slices(len(chunks), max(1, _TOKENS_IN_A_PASS // chunks.shape[1])):
        yield from streamed_outputs(model, list(chunks[part]), device, counted_positions(chunks.shape[1]))


def in_transformers(model: ModelFiles, source: ModelFiles | None, chunks: Array, notes: list[str]) -> Iterator[Array]:
    """Adds to `notes` what a report should say of where a GGUF's weights come from."""
    from logitproof.engines.any_family.passes import logits_of
    from logitproof.verify.network.opening import open_network

    network, own_notes = open_network(model, source)
    notes += [f"{model.path.name}: {note}" for note in own_notes]
    context = chunks.shape[1]
    counted = counted_positions(context)
    for part in slices(len(chunks), max(1, _TOKENS_IN_A_PASS // context)):
        for logits in logits_of(network, chunks[part].tolist(), last=context - counted.start):
            yield logits[: counted.stop - counted.start].numpy()
