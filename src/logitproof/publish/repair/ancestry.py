"""Tells damage from training, so that a repair never turns a fine-tune into the model that it was trained from."""

import re
from collections.abc import Sequence

from logitproof.formats.thresholds import threshold
from logitproof.results.findings import FileFault
from logitproof.verify.file.weights.learned.pairs import tensor_of
from logitproof.verify.file.weights.order import has_reversals
from logitproof.verify.file.weights.relations import UNEXPLAINED
from logitproof.verify.legs import LegReport


def sign_of_training(report: LegReport, faults: Sequence[FileFault]) -> str | None:
    """Returns why the weights that `faults` would have replaced look trained, or None if they look damaged."""
    weights = [each for each in report.comparisons if each.kind == "weight"]
    # Whole numbers are never trained. They are a table, or floats that were stored as the wrong type.
    cosines = {x.tap: x.difference.cosine for x in weights if not re.fullmatch(r"I\d+", x.difference.actual.type)}
    unexplained = [each for each in faults if each.finding.cause in UNEXPLAINED]
    causes = {name: fault.finding.cause for fault in unexplained for name in (*fault.weights, *fault.tensors)}
    # A weight is compared under our name for it if the family is native, and otherwise under its tensor's.
    wrong = [each.tap for each in weights if each.tap in cosines and not each.within_limit]
    differing = {name: cause for name in wrong if (cause := causes.get(name) or causes.get(tensor_of(name)))}
    for name, cause in differing.items():
        if cause == "unknown" and (cosines[name] or 0) > threshold("repair.least_cosine_after_training"):
            return f"{name} is near the source's, but differs in most rows"
    most_damaged = max(threshold("repair.most_damaged_tensors"), threshold("repair.most_damaged_share") * len(cosines))
    if len(differing) > most_damaged:
        return f"{len(differing)} of {len(cosines)} weights differ, and no conversion fault explains it"
    if differing and has_reversals(report):
        return "some weights differ, and the others are not in the source's order"
    return None
