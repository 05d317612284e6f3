"""What a file's weights show without their source."""

from collections.abc import Callable, Mapping

import numpy as np

from logitproof.graph.graph import Extent
from logitproof.graph.taps import expert_of
from logitproof.graph.weights import Weight
from logitproof.progress import progress_bar
from logitproof.results.findings import Differences, finding
from logitproof.verify.file.weights.relations import nonfinite
from logitproof.verify.file.weights.suspects import Suspect, weight_faults


def scan_weights(weights: Mapping[str, Weight], extent: Extent, place: Callable[[str], str] = str) -> Differences:
    """Reports a value that is not finite as a fault, and a tensor of zeros, which a few models have, as a warning."""
    suspects, zeros = [], []
    with progress_bar("Scanning weights", len(weights)) as advance:
        for name, weight in weights.items():
            counts = np.sum([(np.count_nonzero(~np.isfinite(each)), each.any()) for each in weight.chunks()], axis=0)
            if counts[0]:
                suspects.append(Suspect(place(name), weight.stored.name, *nonfinite(int(counts[0]))))
            elif not counts[1] and not name.endswith(".bias"):
                zeros.append(name)
            advance(1)
    differences = Differences(weight_faults(suspects, extent))
    if zeros:
        expert = "" if expert_of(zeros[0]) is None else f", expert {expert_of(zeros[0])},"
        others = f" So do {len(zeros) - 1} more." if len(zeros) > 1 else ""
        detail = f"{weights[zeros[0]].stored.name}{expert} holds only zeros, as after a broken download.{others}"
        differences.warn(finding("file", "tensor_corrupt", detail, place(zeros[0])))
    return differences
