"""Builds transformers' network on a file's weights, as the reference for a family that has no built-in steps."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from logitproof.engines.any_family.index import ValueIndex
from logitproof.engines.any_family.network import LazyNetwork
from logitproof.engines.any_family.values import token_axis, token_rows
from logitproof.engines.any_family.watched import EngineResult, WatchedNetwork
from logitproof.engines.engine import AnyFamilyEngine, ValueEngine
from logitproof.engines.feeds import PLAIN
from logitproof.engines.probes import Probes
from logitproof.errors import EngineError
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.weights import Weight
from logitproof.model.model import ModelFiles
from logitproof.model.vocabulary import read_vocabulary
from logitproof.verify.by_value.tensor_guesses import TensorGuesses
from logitproof.verify.engine.references.transformers import TransformersReference
from logitproof.verify.file.network_passes import NetworkPasses
from logitproof.verify.file.passes import FilePasses
from logitproof.verify.file.weights.learned import LearnedMap, learn_map


def open_reference(
    engine: ValueEngine, checkpoint: ModelFiles, probes: Probes, allow: Collection[str]
) -> tuple[FilePasses, TransformersReference]:
    """This raises EngineError if transformers cannot run the checkpoint."""
    file = engine.model
    learned = learn_map(checkpoint, file) if file.gguf else LearnedMap()
    network = network_on_file(checkpoint, learned)
    readout = _readout(network, file, checkpoint)
    if readout.pooling and isinstance(engine, AnyFamilyEngine):
        engine.pool(readout.pooling)
    longest = max((engine.own_prompts or probes.token_ids).values(), key=len)
    watched = WatchedNetwork(network, longest, readout, positions=engine.positions)
    require_running(replace(watched, token_ids=longest[:2], positions=None))
    if not engine.may_run_source:
        passes: FilePasses = NetworkPasses(watched, probes, checkpoint.extent)
    else:
        passes = FilePasses(Probes([]))
        if file.gguf and _follows_source(engine, watched, on_source := replace(watched, network=network.on_source())):
            watched, learned = on_source, LearnedMap()
    return passes, TransformersReference(engine, watched, TensorGuesses(watched.network, learned), allow)


def network_on_file(checkpoint: ModelFiles, learned: LearnedMap) -> LazyNetwork:
    """A tensor with no partner in the file keeps the source's values."""
    network = LazyNetwork(checkpoint.path, learned.in_source_layout)
    head = next(
        (name for name, x in network.module.named_modules() if x is network.module.get_output_embeddings()), None
    )
    return network.changed(weights={f"{head}.weight": learned.own_head}) if head and learned.own_head else network


def _follows_source(engine: ValueEngine, on_file: WatchedNetwork, on_source: WatchedNetwork) -> bool:
    """Says whether a trace's first values are nearer to the source's than to the file's."""
    shown, gaps = engine.show_values(on_file.token_ids, PLAIN, None), list[list[float]]()
    index = ValueIndex(shown.values, tokens := len(on_file.token_ids))

    def visit(_: str, value: Array) -> None:
        if (axis := token_axis(value.shape, tokens)) is not None and (found := index.nearest(token_rows(value, axis))):
            gaps[-1].append(found.distance)

    for network in (on_file, on_source):
        gaps.append([1.0])
        state = None
        for stage in network.stages:
            state = network.run(stage, state, visit)
            if min(gaps[-1]) < threshold("pairing.near"):
                break
    file_gap, source_gap = (np.log(np.maximum(each, np.finfo(np.float32).eps)).mean() for each in gaps)
    return bool(source_gap < file_gap)


def _readout(network: LazyNetwork, file: ModelFiles, checkpoint: ModelFiles) -> EngineResult:
    has_logits = network.module.get_output_embeddings() is not None
    if type(network.module).__name__.endswith("ForSequenceClassification"):
        return EngineResult("rank")
    if file.pooling == "rank" and has_logits:
        labels = file.header.metadata.get(f"{file.header.architecture}.classifier.output_labels", [])
        tokens = list(read_vocabulary(file.header).tokens)
        if not labels or not set(labels) <= set(tokens):
            raise EngineError(
                "the file is a reranker, and the source has neither a classifier nor tokens for its labels"
            )
        return EngineResult("rank", tuple(map(tokens.index, labels)))
    poolings = (each for each in (file.pooling, checkpoint.pooling) if each in ("mean", "cls", "last"))
    stored = {name: Weight(each) for name, each in file.gguf.tensors.items()} if file.gguf else {}
    layers = sorted(name.removesuffix("weight") for name in stored if re.fullmatch(r"dense_\d\.weight", name))
    dense = [(stored[f"{each}weight"], stored.get(f"{each}bias")) for each in layers]
    return EngineResult(next(poolings, None if has_logits else "mean"), dense=dense)


def require_running(network: WatchedNetwork) -> None:
    try:
        network.run(network.stages[0], None, lambda *_: None)
    except MemoryError:
        raise
    except Exception as error:  # A network that needs more than tokens fails in its own way.
        raise EngineError(f"transformers could not run the source on tokens alone: {str(error)[:300]}") from error
