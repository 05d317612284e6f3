"""Refuses what `verify` cannot judge, and prepares the source and the prompts."""

from dataclasses import replace

from gguf import TokenType

from logitproof.engines.engine import Engine
from logitproof.engines.probes import Probes, load_probes, plain_id_probes
from logitproof.engines.registry import BackendSettings
from logitproof.errors import InputError, LoadError, MissingExtraError, UnsupportedError
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.model.generic_family import NO_EXTENT
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.model.source_tokenizer import source_tokenizer
from logitproof.model.subject import GenericSubject, Subject
from logitproof.verify.engine.coverage import boundaries, reaching
from logitproof.verify.file.weights.folds import folded, folds_of
from logitproof.verify.settings import VerifySettings


def require_verifiable(subject: Subject | GenericSubject, backend: BackendSettings) -> None:
    file, source = subject.model, subject.source
    if backend.name == "none" and not source:
        raise InputError("nothing to verify: give --source, or an --engine other than none")
    if isinstance(subject, GenericSubject) and not (
        isinstance(subject.obstacle, MalformedGGUF) or (source and (source.gguf or not file.gguf))
    ):
        start = f"{subject.obstacle}. The model has no"
        if not (
            subject.is_variant or can_judge_without_steps(subject, backend) or (file.gguf and backend.name == "none")
        ):
            raise UnsupportedError(
                f"{start} built-in reference, so it can only be verified as a GGUF in llama.cpp, "
                "or by a trace or a server together with its checkpoint"
            )
        if file.extent == NO_EXTENT:
            raise UnsupportedError(f"{start} sizes of a language model, so it needs a GGUF as its source")


def can_judge_without_steps(subject: GenericSubject, backend: BackendSettings) -> bool:
    """llama.cpp needs a GGUF. A trace or a server needs a checkpoint, since only transformers can say what is right."""
    if not backend.is_external:
        return backend.takes_any_family and bool(subject.model.gguf)
    return backend.takes_any_family and not (subject.source or subject.model).gguf


def comparable(subject: Subject | GenericSubject) -> tuple[Subject | GenericSubject, list[str]]:
    """Returns the subject with a source of the file's shape, and a note of what was cut from that source."""
    notes: list[str] = []
    if isinstance(subject, Subject) and subject.source:
        source, notes = _without_padding(subject.source, subject.model)
        # The file leg compares the pooling apart from the steps.
        if source.settings.pooling != subject.model.settings.pooling:
            source = source.with_settings(pooling=subject.model.settings.pooling)
        source = _with_folds(_within_context(source, subject.model), subject.model)
        subject = replace(subject, source=source)
    elif subject.source and (difference := _other_model(subject.source, subject.model)):
        raise InputError(f"{subject.source.path} is another model than {subject.model.path}: {difference}")
    return subject, notes


def _with_folds(source: NativeModel, file: NativeModel) -> NativeModel:
    """Gives the source the channel scales that a packer has folded into the file, which leave its results alone."""
    if not any(each.stored.is_packed for each in file.weights.lazy.values()):
        return source
    changes = folded(folds_of(source.graph), source.weights.lazy, file.weights.lazy)
    return replace(source, weights=source.weights.changed(changes))


def _within_context(source: NativeModel, file: NativeModel) -> NativeModel:
    """Cuts the source's table of learned positions to the rows that a file with a shorter context has."""
    name, rows = "embed.positions", file.graph.context_length
    if name not in source.weights or rows >= source.graph.context_length:
        return source
    cut = replace(table := source.weights.lazy[name], stored=table.stored.part(0, rows))
    graph = replace(source.graph, weight_shapes={**source.graph.weight_shapes, name: cut.shape})
    return replace(source, extent=graph, weights=source.weights.changed({name: cut}))


def open_probes(subject: Subject | GenericSubject, engine: Engine | None, settings: VerifySettings) -> Probes:
    """Returns the prompts to run. There are none if only a trace is judged, or if nothing here can run the model."""
    file, source, room = subject.model, subject.source, settings.max_tokens
    own_prompts = engine.own_prompts if engine else {}
    if own_prompts and settings.prompts and not source:
        raise InputError("a trace has its own token ids, so prompts are of use only with a source")
    for name, token_ids in own_prompts.items():
        if len(token_ids) > room:
            raise InputError(f"{name} has {len(token_ids)} tokens; raise --max-tokens to judge it")
    can_run = isinstance(subject, Subject) or (file.gguf and NO_EXTENT not in (file.extent, source and source.extent))
    if not (can_run or (engine and engine.server)) or (own_prompts and not source):
        return Probes([])
    if engine and engine.max_tokens:
        room = min(room, engine.max_tokens)
    try:
        probes = load_probes(settings.prompts, file, source, room)
    except LoadError:
        return plain_id_probes(file, room)
    except MissingExtraError:
        if settings.prompts:
            raise
        probes = plain_id_probes(file, room)
    has_reference = isinstance(subject, Subject) or not (source or file).gguf
    if not engine or not has_reference or own_prompts:
        return probes
    return _respelled(reaching(probes, boundaries(file, source)), engine, room)


def _respelled(probes: Probes, engine: Engine, room: int) -> Probes:
    """Gives an engine that takes only text the tokens that it will make of each prompt."""
    taken = {name: engine.respelled(token_ids)[:room] for name, token_ids in probes.token_ids.items()}
    changed = {name: token_ids for name, token_ids in taken.items() if token_ids not in ([], probes.token_ids[name])}
    notes = [f"The exact tokens of {name!r}: the server takes only text, so it ran that text's." for name in changed]
    kept = [each for each in probes.identities if each["name"] not in changed]
    return replace(probes, identities=kept, left_out=probes.left_out + notes).with_ids(changed)


def _other_model(source: ModelFiles, file: ModelFiles) -> str | None:
    sizes = [f"{each.extent.layers} blocks of width {each.extent.width}" for each in (source, file)]
    stored = {name.split(".")[1] for name in (file.gguf.tensors if file.gguf else ()) if name.startswith("blk.")}
    # A file that counts more blocks than it stores is the source's model with a wrong key.
    is_miscounted = (
        source.extent.layers == len(stored) < file.extent.layers and source.extent.width == file.extent.width
    )
    if sizes[0] != sizes[1] and NO_EXTENT not in (source.extent, file.extent) and not is_miscounted:
        return " against ".join(sizes)
    names = [repr(each.gguf.architecture) for each in (source, file) if each.gguf]
    return " against ".join(names) if len(set(names)) > 1 else None


def _without_padding(source: NativeModel, file: NativeModel) -> tuple[NativeModel, list[str]]:
    """Cuts the embedding rows that no text reaches and that the file leaves out, as Gemma 3's converter does."""
    size = file.extent.vocab_size
    tokenizer = source_tokenizer(source) if size < source.extent.vocab_size and not source.gguf else None
    if tokenizer is None:
        return source, []
    # The token that stands for an image is no text either.
    unreached = {TokenType.UNUSED, TokenType.CONTROL} if source.multimodal else {TokenType.UNUSED}
    if not unreached.issuperset(tokenizer.vocabulary.token_types[size:]):
        return source, []
    lazy = source.weights.lazy
    cut = {
        name: replace(lazy[name], stored=lazy[name].stored.part(0, size))
        for name in lazy.keys() & {"embed", "embed_layers", "logits"}
    }
    note = f"The source's embedding rows from {size} on, which no text reaches and the file leaves out."
    return replace(source.with_settings(vocab_size=size), weights=source.weights.changed(cut)), [note]
