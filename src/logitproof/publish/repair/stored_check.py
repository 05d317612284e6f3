"""Finds the faults in what a file stores between the rounds of a repair, without repeating what cannot have changed."""

from collections.abc import Collection

from logitproof.model.subject import GenericSubject, Subject
from logitproof.results.findings import Differences, FileFault
from logitproof.verify.file.leg import compare_header, compare_stored, contradiction, miswiring
from logitproof.verify.file.loading import judge_loading
from logitproof.verify.inputs import comparable, open_probes
from logitproof.verify.legs import LegReport
from logitproof.verify.settings import VerifySettings


class StoredCheck:
    """Runs no prompt, and compares the weights only once. The result of a repair is verified in full afterwards."""

    def __init__(self, keep: Collection[str], settings: VerifySettings) -> None:
        self.keys_changed = True
        self._keep, self._settings = keep, settings
        self._kept_tensors: list[FileFault] | None = None
        """These faults of tensors stay in every round. It is None until the weights have been compared."""

    def check(self, subject: Subject | GenericSubject) -> LegReport:
        if self._kept_tensors is not None and not self.keys_changed:
            return LegReport()
        if broken := contradiction(subject):
            return broken
        subject, _ = comparable(subject)
        if broken := miswiring(subject):
            return broken
        probes = open_probes(subject, None, self._settings)
        report = (compare_stored if self._kept_tensors is None else compare_header)(subject, probes)
        report.faults += self._kept_tensors or []
        self._kept_tensors = [each for each in report.faults if each.tensors and each.finding.cause in self._keep]
        report.add(judge_loading(subject.model, subject.source, report, None, None))
        return report


def is_refused(subject: Subject | GenericSubject) -> bool:
    """Says whether llama.cpp does not load the file."""
    return not judge_loading(subject.model, None, Differences(), None, None).complete
