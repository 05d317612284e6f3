"""Judges whether llama.cpp loads a file. It asks llama.cpp, and without one it compares with our converter."""

from collections.abc import Sequence
from dataclasses import dataclass

from logitproof.engines.engine import NEEDS_TARGET_MODEL, Engine, Trial
from logitproof.engines.llamacpp.build import Build
from logitproof.engines.llamacpp.process import HOW_TO_INSTALL, llamacpp_installed
from logitproof.engines.llamacpp.server_program import find_server
from logitproof.engines.llamacpp.trial import try_in_process, try_in_server
from logitproof.errors import LoadError
from logitproof.formats.gguf_reader import GGUFFile
from logitproof.model.generic_family import NO_EXTENT
from logitproof.model.loadability import Departure, departures
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.results.findings import Differences, Finding, finding
from logitproof.verify.file.alone import refusal
from logitproof.verify.file.weights.learned.judging import lost_everywhere

# A file with one of these faults may be refused for that very fault.
_CAUSES_OF_REFUSALS = ("metadata", "tensor_missing", "output_head", "pretokenizer", "vocabulary")
_MOST_NAMED = 3


@dataclass
class Loading(Differences):
    is_refused: bool = False
    """True if llama.cpp was asked and would not run the file through the file's own fault."""


def judge_loading(
    file: ModelFiles, source: ModelFiles | None, stored: Differences, build: Build | None, engine: Engine | None
) -> Loading:
    """Reports whether the file loads. `stored` is the file leg's report so far, and `engine` is about to be judged."""
    report, parent = Loading(), source.gguf if source else None
    if file.gguf is None or file.extent == NO_EXTENT:
        return report
    trial = _trial(file, file.gguf, build, engine)
    if trial and not trial.refusal:
        report.summary.append(f"The file loads and decodes a token in {trial.build}.")
        if trial.is_pinned:
            return report
    if trial and NEEDS_TARGET_MODEL in (trial.refusal or ""):
        report.inconclusive(f"Whether the file runs: {trial.build} loads it, but runs a draft only beside its target.")
        return report
    found = departures(file, parent)
    if trial is None or trial.lacks_architecture:
        _judge_untried(trial, found, stored, report)
    elif trial.refusal and not (trial.is_pinned or found) and isinstance(file, NativeModel):
        # Older builds refuse some sound files, and even abort on them. One that is the engine is blamed in its own leg.
        detail = f"The file has what converters write, but does not run in {trial.build}: {trial.refusal}."
        if build is None:
            report.warn(finding("engine", "metadata", detail))
        report.skip(f"Whether a newer llama.cpp loads the file. To try it, {HOW_TO_INSTALL}.")
    elif trial.refusal:
        is_shared = bool(parent and source and (theirs := _trial(source, parent, build, None)) and theirs.refusal)
        _judge_refused(file, source, trial, found, stored, report, is_shared=is_shared)
    elif fatal := [each for each in found if each.is_fatal]:
        report.inconclusive(f"Whether other builds of llama.cpp load the file too. {_problems(fatal)}")
    return report


def judge_without_loading(file: ModelFiles, source: ModelFiles | None, stored: Differences) -> Differences:
    """Reports what the header alone says about whether the file loads."""
    report = Loading()
    if file.extent != NO_EXTENT:
        report.skip("Loading the file in llama.cpp. Its keys and types were compared with what converters write.")
        _judge_departures(departures(file, source.gguf if source else None), stored, report)
    return report


def _trial(model: ModelFiles, file: GGUFFile, build: Build | None, engine: Engine | None) -> Trial | None:
    """Returns None if no llama.cpp is at hand. The pinned one decides, unless the user's build may know more."""
    asks_build = build and not (llamacpp_installed() and isinstance(model, NativeModel))
    # The engine's process keeps the file loaded. If it fails, its own options may be the reason.
    if engine and (asks_build or not build) and (trial := engine.trial()) and not trial.refusal:
        return trial
    if asks_build and not ((trial := try_in_process(file, build)).refusal and llamacpp_installed()):
        return trial
    if llamacpp_installed():
        return try_in_process(file, None)
    return try_in_server(file, program) if (program := find_server(None)) else None


def _judge_untried(trial: Trial | None, found: Sequence[Departure], stored: Differences, report: Loading) -> None:
    reason = f"{trial.build} does not know its architecture" if trial else "no llama.cpp was found"
    advice = "" if trial and trial.is_pinned else f" To try it, {HOW_TO_INSTALL}."
    report.skip(
        f"Loading the file in llama.cpp was not tried, because {reason}. "
        f"Its keys and types were compared with what converters write.{advice}"
    )
    _judge_departures(found, stored, report)


def _judge_departures(found: Sequence[Departure], stored: Differences, report: Loading) -> None:
    if found:
        report.inconclusive(f"Whether llama.cpp loads the file. {_problems(found)}")
    if (fatal := [each for each in found if each.is_fatal]) and not stored.failed("metadata"):
        report.fail(_finding(_problems(fatal), fatal))


def _judge_refused(
    file: ModelFiles,
    source: ModelFiles | None,
    trial: Trial,
    found: Sequence[Departure],
    stored: Differences,
    report: Loading,
    *,
    is_shared: bool,
) -> None:
    """Reports a refusal. `is_shared` says that llama.cpp also refuses the GGUF that the file was made from."""
    assert trial.refusal
    likely = [each for each in found if each.is_fatal or each.name in trial.refusal] or found
    # This keeps the file from passing where no finding is made, or where --allow accepts it.
    report.inconclusive(f"Whether the file runs: it does not in {trial.build}. {trial.refusal}")
    may_be_too_old = not trial.is_pinned or (is_shared and not isinstance(file, NativeModel))
    if may_be_too_old and not any(each.is_fatal or each.name in trial.refusal for each in found):
        return
    report.is_refused = True
    lost = (name for each in stored.faults if not each.warning for name in each.tensors)
    # The comparison with the source may already have named the fault for which llama.cpp refuses the file.
    if any(f"'{name}' not found" in trial.refusal for name in lost):
        return
    if source and not source.gguf and (lacking := lost_everywhere(source, file, trial.refusal)):
        report.faults += lacking
        return
    has_wrong_setting = any(each.ops and each.finding.blame == "file" and not each.warning for each in stored.faults)
    is_explained = (has_wrong_setting or stored.failed(*_CAUSES_OF_REFUSALS)) and not likely
    if is_explained or (is_shared and stored.failed()):
        return
    refused = refusal(LoadError(trial.refusal), file)
    report.fail(_finding(f"{refused.detail} {_problems(likely)}", likely) if likely else refused)


def _finding(detail: str, found: Sequence[Departure]) -> Finding:
    remedies = dict.fromkeys(each.remedy for each in found)
    return finding("file", "metadata", detail, remedy=" ".join(remedies))


def _problems(found: Sequence[Departure]) -> str:
    problems = " ".join(each.problem for each in found[:_MOST_NAMED])
    more = len(found) - _MOST_NAMED
    return f"{problems} There are {more} more such keys or tensors." if more > 0 else problems
