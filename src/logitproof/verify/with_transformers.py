"""Builds transformers' network on a file's weights, as the reference for a family that has no built-in steps."""

import re
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from logitproof.engines.any_family.index import ValueIndex, distance
from logitproof.engines.any_family.network import LazyNetwork
from logitproof.engines.any_family.pairing import RESULTS
from logitproof.engines.any_family.values import token_axis, token_rows
from logitproof.engines.any_family.watched import EngineResult, WatchedNetwork
from logitproof.engines.engine import AnyFamilyEngine, ValueEngine
from logitproof.engines.feeds import PLAIN
from logitproof.engines.probes import Probes
from logitproof.errors import EngineError, NetworkError
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.weights import Weight
from logitproof.model.model import ModelFiles
from logitproof.model.modules import further_modules
from logitproof.model.vocabulary import read_vocabulary
from logitproof.verify.by_value.tensor_guesses import TensorGuesses
from logitproof.verify.engine.references.transformers import TransformersReference
from logitproof.verify.file.network_passes import NetworkPasses
from logitproof.verify.file.passes import FilePasses
from logitproof.verify.file.weights.learned import LearnedMap, learn_map

_POOLINGS = ("mean", "cls", "last")


def open_reference(
    engine: ValueEngine, checkpoint: ModelFiles, probes: Probes, allow: Collection[str]
) -> tuple[FilePasses, TransformersReference]:
    """This raises EngineError if transformers cannot run the checkpoint."""
    file = engine.model
    learned = learn_map(checkpoint, file) if file.gguf else LearnedMap()
    network = network_on_file(checkpoint, learned)
    readout = _readout(network, file, checkpoint)
    if engine.own_prompts and (further_modules(checkpoint.path) or checkpoint.pooling not in (None, *_POOLINGS)):
        raise EngineError("a trace cannot be held to the pooling or the further modules that this source has")
    if readout.pooling and isinstance(engine, AnyFamilyEngine):
        engine.pool(readout.pooling)
    longest = max((engine.own_prompts or probes.token_ids).values(), key=len)
    watched = WatchedNetwork(network, longest, readout, positions=engine.positions)
    require_running(replace(watched, token_ids=longest[:2], positions=None))
    if not engine.may_run_source:
        passes: FilePasses = NetworkPasses(watched, probes, checkpoint.extent)
    else:
        passes = FilePasses(Probes([]) if engine.own_prompts else probes)
        if file.gguf and _follows_source(engine, watched, on_source := replace(watched, network=network.on_source())):
            watched, learned = on_source, LearnedMap()
            engine.description = ["The trace follows the source's weights and not the file's, so it is held to those."]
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

    def visit(site: str, value: Array) -> None:
        if site in RESULTS:
            gaps[-1] += [distance(value, shown.values[x]) for x, shape in index.shapes.items() if shape == value.shape]
        elif (axis := token_axis(value.shape, tokens)) is not None and (
            found := index.nearest(token_rows(value, axis))
        ):
            gaps[-1].append(found.distance)

    stages = None
    for network in (on_file, on_source):
        gaps.append([1.0])
        state, network = None, replace(network, output_rows=shown.output_rows)
        for stage in network.stages[:stages]:
            state = network.run(stage, state, visit)
            # The embedding alone may be the same on both sides.
            if not stages and sum(each < threshold("pairing.near") for each in gaps[-1]) > 1:
                stages = stage + 1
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
    poolings = (each for each in (file.pooling, checkpoint.pooling) if each in _POOLINGS)
    stored = {name: Weight(each) for name, each in file.gguf.tensors.items()} if file.gguf else {}
    layers = sorted(name.removesuffix("weight") for name in stored if re.fullmatch(r"dense_\d\.weight", name))
    dense = [(stored[f"{each}weight"], stored.get(f"{each}bias")) for each in layers]
    return EngineResult(next(poolings, None if has_logits else "mean"), dense=dense)


def require_running(network: WatchedNetwork) -> None:
    try:
        network.run(network.stages[0], None, lambda *_: None)
    except NetworkError as error:
        raise EngineError(str(error)) from error
