"""Builds transformers' network on a file's weights, as the reference for a family that has no built-in steps."""

from collections.abc import Collection
from dataclasses import replace

from logitproof.engines.any_family.network import LazyNetwork
from logitproof.engines.any_family.watched import Readout, WatchedNetwork
from logitproof.engines.engine import AnyFamilyEngine, ValueEngine
from logitproof.engines.probes import Probes
from logitproof.errors import EngineError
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
    network = LazyNetwork(checkpoint.path, learned.in_source_layout)
    readout = _readout(network, file, checkpoint)
    if readout.pooling and isinstance(engine, AnyFamilyEngine):
        engine.pool(readout.pooling)
    longest = max((engine.own_prompts or probes.token_ids).values(), key=len)
    watched = WatchedNetwork(network, longest, readout, positions=engine.positions)
    _require_running(replace(watched, token_ids=longest[:2], positions=None))
    reference = TransformersReference(engine, watched, TensorGuesses(network, learned, network.stored), allow)
    is_converted = file.gguf and probes.token_ids
    return NetworkPasses(watched, network.stored, probes, checkpoint.extent) if is_converted else FilePasses(
        probes
    ), reference


def _readout(network: LazyNetwork, file: ModelFiles, checkpoint: ModelFiles) -> Readout:
    has_logits = network.module.get_output_embeddings() is not None
    if type(network.module).__name__.endswith("ForSequenceClassification"):
        return Readout("rank")
    if file.pooling == "rank" and has_logits:
        labels = file.header.metadata.get(f"{file.header.architecture}.classifier.output_labels", [])
        tokens = list(read_vocabulary(file.header).tokens)
        if not labels or not set(labels) <= set(tokens):
            raise EngineError(
                "the file is a reranker, and the source has neither a classifier nor tokens for its labels"
            )
        return Readout("rank", tuple(map(tokens.index, labels)))
    poolings = (each for each in (file.pooling, checkpoint.pooling) if each in ("mean", "cls", "last"))
    return Readout(next(poolings, None if has_logits else "mean"))


def _require_running(network: WatchedNetwork) -> None:
    try:
        network.run(network.stages[0], None, lambda *_: None)
    except MemoryError:
        raise
    except Exception as error:  # A network that needs more than tokens fails in its own way.
        raise EngineError(f"transformers could not run the source on tokens alone: {str(error)[:300]}") from error
