"""Has transformers judge a checkpoint against its source, in a family that has no built-in steps."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from logitproof.engines.any_family.network import LazyNetwork
from logitproof.engines.any_family.watched import EngineResult, WatchedNetwork
from logitproof.engines.probes import Probes
from logitproof.engines.transformers_loading import read_config
from logitproof.errors import EngineError, NetworkError
from logitproof.families.config_keys import has_no_effect
from logitproof.formats.thresholds import threshold
from logitproof.graph.weights import Weight
from logitproof.model.model import ModelFiles
from logitproof.results.findings import Differences, finding
from logitproof.verify.file.network_passes import NetworkPasses, network_result
from logitproof.verify.file.weights.by_name import compare_by_name
from logitproof.verify.legs import LegReport, joined
from logitproof.verify.tolerances import packed_profile

_COMPARED_APART = ("max_position_embeddings", "tie_word_embeddings")


def compare_networks(source: ModelFiles, file: ModelFiles, probes: Probes) -> LegReport:
    """Compares the configs and the weights."""
    report = compare_by_name(source, file, partial(_keeps_results, source, probes))
    try:
        return joined(report, _compare_configs(*(read_config(each.path).get_text_config() for each in (source, file))))
    except EngineError:
        report.inconclusive("The settings, because transformers cannot read both configs.")
        return report


def with_loss(source: ModelFiles, file: ModelFiles, probes: Probes, stored: LegReport) -> LegReport:
    """Adds the KL. That transformers runs the file also shows that it lacks no tensor."""
    try:
        original, packed = LazyNetwork(source.path), LazyNetwork(file.path)
        return NetworkPasses(_watched(packed), probes, file.extent, original).measured(stored)
    except (EngineError, NetworkError) as error:
        reason = str(error).replace(str(file.path), "the file").replace(str(source.path), "the source")
        report = joined(stored)
        report.inconclusive(f"Whether the file runs, and what it loses: {reason}")
        return report


def _watched(network: LazyNetwork) -> WatchedNetwork:
    has_logits = network.module.get_output_embeddings() is not None
    return WatchedNetwork(network, (), EngineResult(None if has_logits else "mean"))


def _keeps_results(source: ModelFiles, probes: Probes, changed: Mapping[str, Weight]) -> bool:
    token_ids = max(probes.token_ids.values(), key=len)[: int(threshold("file.least_kl_tokens"))]
    with suppress(EngineError, NetworkError):
        network = LazyNetwork(source.path)
        before, after = (network_result(_watched(x), token_ids) for x in (network, network.changed(weights=changed)))
        return bool(np.linalg.norm(after - before) <= packed_profile().fold_error * np.linalg.norm(before))
    return False


def _compare_configs(source: Any, file: Any) -> Differences:
    differences, wanted, found = Differences(), source.to_dict(), file.to_dict()
    declared = {"model_type", *inspect.signature(type(source)).parameters}
    for key in sorted(wanted.keys() | found.keys()):
        if wanted.get(key) == found.get(key) or key in _COMPARED_APART or (has_no_effect(key) and key != "model_type"):
            continue
        values = f"{key} is {found.get(key)!r} in the file's config.json and {wanted.get(key)!r} in the source's"
        if key in declared:
            differences.fail(finding("file", "metadata", f"{values}.", remedy=f"Give {key} the source's value."))
        else:
            differences.inconclusive(f"Whether it matters that {values}.")
    return differences
