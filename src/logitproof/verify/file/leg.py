"""The file leg of `verify`: what a GGUF or a checkpoint stores, against its source or by itself.

This decides the file's verdict. Running the prompts afterwards shows where a difference starts and what it costs.
"""

from collections.abc import Mapping
from dataclasses import replace

from logitproof.engines.probes import Probes
from logitproof.errors import InputError
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.stored import is_decodable
from logitproof.graph.weights import Weight
from logitproof.model.model import MissingWeight, ModelFiles, NativeModel
from logitproof.model.subject import GenericSubject, Subject
from logitproof.results.findings import Differences, FileFault, finding
from logitproof.results.result import worst_by_layer
from logitproof.verify.file.alone import chat_faults, contradiction_finding, dialect_warning, unread_key_warnings
from logitproof.verify.file.blame import setting_faults, wiring_fault
from logitproof.verify.file.checkpoints import compare_side_files, with_checkpoint_remedies
from logitproof.verify.file.declared import compare_declared
from logitproof.verify.file.parent_keys import compare_keys
from logitproof.verify.file.steps import compare_steps, require_same_shape
from logitproof.verify.file.tokenizer.comparison import compare_tokenizers
from logitproof.verify.file.weights.learned.judging import compare_learned_weights
from logitproof.verify.file.weights.packed import judge_packing
from logitproof.verify.file.weights.pairing import compare_weights
from logitproof.verify.file.weights.parent import compare_media_tensors, compare_tensors
from logitproof.verify.file.weights.rounding import WeightMatch, WeightPair
from logitproof.verify.file.weights.scan import scan_weights
from logitproof.verify.file.weights.suspects import boundary_after
from logitproof.verify.legs import LegReport, inconclusive, joined

_ONLY_TEXT = "The image encoder: only the text model is compared."


def compare_stored(
    subject: Subject | GenericSubject, probes: Probes, known: Mapping[WeightPair, WeightMatch] = {}
) -> LegReport:
    """Compares all that the file stores. `known` holds the weights that were compared as a pass read them."""
    file, source = subject.model, subject.source
    if source and not file.gguf:
        return _compare_checkpoints(subject, source, probes, known)
    if isinstance(subject, Subject):
        report = _compare_native(subject.source, subject.model, probes, known)
    else:
        report = _compare_generic(subject)
    if not file.gguf:
        report.add(judge_packing(file))
    if source and source.gguf:
        media = compare_media_tensors(source, file)
        # The text model's reference cannot measure what these faults cost.
        report.add(replace(media, faults=[replace(each, weights=()) for each in media.faults]))
    return _with_tokenizer(report, source, file, probes)


def _compare_checkpoints(
    subject: Subject | GenericSubject, source: ModelFiles, probes: Probes, known: Mapping[WeightPair, WeightMatch]
) -> LegReport:
    """Compares a checkpoint with the one that it was made from. Without built-in steps, it also measures the KL."""
    file = subject.model
    report = joined(judge_packing(file), compare_side_files(source, file, probes))
    if isinstance(source, NativeModel) and isinstance(file, NativeModel) and isinstance(subject, Subject):
        settings = Differences(compare_steps(source, file))
        report = joined(settings, _measured(compare_weights(source, file, known)), report, unread_key_warnings(source))
        if source.multimodal:
            report.skip(_ONLY_TEXT)
    else:
        from logitproof.verify.file.checkpoint_networks import compare_networks, with_loss

        report = with_loss(source, file, probes, joined(_measured(compare_networks(source, file, probes)), report))
    return replace(report, faults=with_checkpoint_remedies(report.faults))


def compare_header(subject: Subject | GenericSubject, probes: Probes) -> LegReport:
    """Finds the faults of a file's keys, without comparing its weights."""
    file, source, report = subject.model, subject.source, LegReport()
    if isinstance(subject, Subject) and subject.source:
        report.faults += setting_faults(subject.source, subject.model, probes.longest)
    elif source and source.gguf:
        report.add(compare_keys(source.gguf, file.header))
    return _with_tokenizer(report, source, file, probes)


def _with_tokenizer(report: LegReport, source: ModelFiles | None, file: ModelFiles, probes: Probes) -> LegReport:
    """Adds what does not depend on the family: the tokenizer, the chat template and what the model declares."""
    if source is None:
        report.skip("The file against its source. Give --source: without one, a wrong conversion cannot be seen.")
        report.judged = False
    else:
        report.add(compare_declared(source, file))
        report.add(compare_tokenizers(source, file, probes))
    report.add(chat_faults(file, source, report))
    report.add(dialect_warning(file))
    return report


def contradiction(subject: Subject | GenericSubject) -> LegReport | None:
    """Returns the whole file leg for a file that contradicts itself, and None for any other."""
    if isinstance(subject, Subject) or not isinstance(error := subject.obstacle, MalformedGGUF):
        return None
    file, source = subject.model.header, subject.source
    report = inconclusive("Everything else, because the file cannot be run.")
    blocks = file.metadata.get(f"{file.architecture}.block_count")
    # Only a source can tell a tensor that was lost from a file that miscounts its blocks.
    if isinstance(error, MissingWeight) and source and source.extent.layers == blocks:
        report.fail(finding("file", "tensor_missing", f"The file lacks a tensor: {subject.reason}.", error.weight))
    else:
        report.fail(contradiction_finding(error))
    return report


def miswiring(subject: Subject | GenericSubject) -> LegReport | None:
    """Returns the whole file leg for a file whose keys make other steps of its source's weights.

    It refuses a source that has other weights, and returns None where both have the same steps.
    """
    if not (isinstance(subject, Subject) and subject.source):
        return None
    try:
        require_same_shape(subject.source, subject.model)
    except InputError:
        if not (found := wiring_fault(subject.source, subject.model)):
            raise
        unjudged = inconclusive("Everything else, because the file and its source do not have the same steps.")
        return replace(unjudged, faults=[FileFault(found)])
    return None


def _compare_native(
    source: NativeModel | None, file: NativeModel, probes: Probes, known: Mapping[WeightPair, WeightMatch]
) -> LegReport:
    """Compares the settings and the weights by what they mean in the family."""
    if source is None:
        sound = file.weights.sketched_as_sound()
        unread = {name: weight for name, weight in file.all_weights().items() if weight not in sound}
        return joined(scan_weights(unread, file.extent), unread_key_warnings(file))
    settings = Differences(setting_faults(source, file, probes.longest))
    report = joined(settings, _measured(compare_weights(source, file, known)))
    if not source.gguf:
        report.add(unread_key_warnings(source))
        if source.multimodal or (file.gguf and file.gguf.media_tensors):
            report.skip(_ONLY_TEXT)
    return joined(report, unread_key_warnings(file))


def _compare_generic(subject: GenericSubject) -> LegReport:
    """Compares a parent's settings and weights by their names, and a checkpoint's weights by their values."""
    file, source, report = subject.model, subject.source, LegReport()
    if subject.is_variant:
        remedy = "Check that this is meant, and if not, convert again. It was judged like a model of an unknown family."
        report.warn(finding("file", "metadata", f"{subject.reason}.", remedy=remedy))
    report.summary.append(f"No built-in steps were used: {subject.reason.split(': ', 1)[-1]}.")
    if source and source.gguf and file.gguf:
        report.skip("The source itself: whatever is wrong in it is wrong in the file too.")
        return joined(report, compare_keys(source.gguf, file.gguf), _measured(compare_tensors(source, file)))
    if source and file.gguf:
        return joined(report, _measured(compare_learned_weights(source, file)))
    tensors = file.gguf.tensors if file.gguf else {}
    decodable = {name: Weight(each) for name, each in tensors.items() if is_decodable(each.type)}
    return joined(report, scan_weights(decodable, file.extent, boundary_after))


def _measured(weights: LegReport) -> LegReport:
    errors = [(each.tap, each.relative_error) for each in weights.comparisons]
    metrics = {
        "file.tensors": len(errors),
        "file.tensors_differing": sum(not each.within_limit for each in weights.comparisons),
        "file.max_weight_error": max((error for _, error in errors), default=0.0),
    }
    by_layer = {"file.weight_error": worst_by_layer(errors)}
    return replace(weights, metrics=metrics, layer_metrics=by_layer)
