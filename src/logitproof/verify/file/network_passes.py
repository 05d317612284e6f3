"""Runs transformers on the source and on the file's weights, to measure what the conversion has lost."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from logitproof.engines.any_family.network import LazyNetwork
from logitproof.engines.any_family.watched import WatchedNetwork
from logitproof.engines.probes import Probes
from logitproof.errors import NetworkError
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.graph.graph import Extent
from logitproof.verify.file.costs import tokenization_cost
from logitproof.verify.file.passes import FilePasses
from logitproof.verify.legs import LegReport, joined


class NetworkPasses(FilePasses):
    def __init__(
        self, network: WatchedNetwork, probes: Probes, extent: Extent, source: LazyNetwork | None = None
    ) -> None:
        """`network` has the file's weights, and unless `source` is given, the source's folder."""
        super().__init__(probes)
        self._network, self._extent, self._source = network, extent, source

    def report(self, stored: LegReport) -> LegReport:
        # The engine's leg runs the same network, and reports that it fails.
        with suppress(NetworkError):
            return self.measured(stored)
        return stored

    def measured(self, stored: LegReport) -> LegReport:
        report, file = joined(stored), self._network
        source = replace(file, network=self._source or file.network.on_source())
        if stored.metrics.get("file.max_weight_error") or stored.faults:
            prompt, token_ids = max(self._probes.token_ids.items(), key=lambda item: len(item[1]))
            opening = token_ids[: int(threshold("file.least_kl_tokens"))]
            expected, actual = ({file.readout.tap: network_result(each, opening)} for each in (source, file))
            report.add_outputs("file", prompt, expected, actual, None)
        report.sum_up_distances(
            "file", "Quantization loss" if stored.is_only_rounded else "The file's weights", "the source"
        )
        if not file.readout.pooling:
            kl, logits = report.metrics.get("file.mean_kl"), lambda token_ids: network_result(source, token_ids)
            costs = (kl if each.weights else tokenization_cost(logits, self._extent, each) for each in report.faults)
            report.faults = [each.costing(cost) for each, cost in zip(report.faults, list(costs), strict=True)]
        return report


def network_result(network: WatchedNetwork, token_ids: Sequence[int]) -> Array:
    network, state = replace(network, token_ids=token_ids, positions=None), None
    for stage in network.stages:
        state = network.run(stage, state, lambda *_: None)
    assert state
    return network.result(state)
