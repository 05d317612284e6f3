"""What a GGUF shows by itself, with no source to compare it with."""

from contextlib import suppress
from dataclasses import replace

from logitproof.engines.probes import tokenizer_probes
from logitproof.errors import BuildLoadError, InputError, LoadError
from logitproof.families.config_keys import sounds_mathematical
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.model.model import ModelFiles, NativeModel
from logitproof.model.source_tokenizer import source_tokenizer
from logitproof.model.vocabulary import Vocabulary, read_vocabulary
from logitproof.results.findings import Blame, Differences, FileFault, Finding, finding
from logitproof.verify.file.tokenizer.stops import only_embeds, unheeded_end_of_turn, unusable_special_tokens
from logitproof.verify.file.tokenizer.templates import broken_templates


def contradiction_finding(error: MalformedGGUF) -> Finding:
    problem = str(error).removeprefix(f"{error.path}: ")
    return finding("file", "metadata", f"The file contradicts itself at {problem}.")


def dialect_warning(file: ModelFiles) -> Differences:
    """Says what had to be assumed or renamed to read one of Ollama's files."""
    differences = Differences()
    if file.gguf and file.gguf.adaptation:
        detail = f"The file is in Ollama's dialect, and was read as Ollama reads it: {file.gguf.adaptation}."
        remedy = "Run it in Ollama, or convert again for llama.cpp."
        differences.warn(finding("file", "metadata", detail, remedy=remedy))
    return differences


def refusal(error: LoadError, file: ModelFiles) -> Finding:
    """Returns the finding for a file that llama.cpp does not load.

    The file is blamed, unless llama.cpp only lacks a place for tensors that the reference can run. A user's own build
    may just be too old, so it is blamed for a file that the pinned build does not refuse.
    """
    has_biases = isinstance(file, NativeModel) and any(name.endswith(".bias") for name in file.weights.lazy)
    blame: Blame = "engine" if has_biases and "wrong number of tensors" in str(error) else "file"
    blame = "engine" if isinstance(error, BuildLoadError) else blame
    return finding(blame, "metadata", f"{error}".rstrip(".") + ".")


def unread_key_warnings(model: NativeModel) -> Differences:
    """Warns of keys that nothing reads, which may show that the model's authors compute something else."""
    differences, owner = Differences(), "file" if model.gguf else "source's config.json"
    notable = [key for key in model.unread_keys if model.gguf or sounds_mathematical(key)]
    if notable:
        detail = f"The {owner} sets {', '.join(notable)}, which llama.cpp and transformers ignore in this family."
        remedy = "Check whether the model comes with code of its own that reads it. If so, run it with that code."
        differences.warn(finding("file", "metadata", detail, remedy=remedy))
    for key in sorted(set(model.unread_keys) - set(notable)):
        differences.skip(f"The key {key!r} of config.json, which transformers does not compute with.")
    return differences


def chat_faults(file: ModelFiles, source: ModelFiles | None = None, compared: Differences | None = None) -> Differences:
    """Finds flaws in the templates and stop tokens. One that the file only took over from its source is a warning."""
    if file.gguf is None or (vocabulary := read_vocabulary(file.gguf)).is_empty or only_embeds(file):
        return Differences()
    flaws = list(broken_templates(vocabulary, [each for each in tokenizer_probes() if each.messages]))
    if not flaws and (found := unusable_special_tokens(vocabulary) or unheeded_end_of_turn(vocabulary)):
        flaws = [FileFault(found)]
    if not flaws or (compared and compared.failed("bos", "eos", "chat_template", "vocabulary", "special_token")):
        return Differences()
    original = readable_vocabulary(source) if source else None
    inherited = source is not None and vocabulary.templates.keys() <= (original.templates.keys() if original else set())
    return Differences([replace(each, warning=each.warning or inherited) for each in flaws])


def readable_vocabulary(model: ModelFiles) -> Vocabulary | None:
    """Returns the vocabulary of a GGUF or a checkpoint, or None if it has none that we can read."""
    with suppress(InputError):
        if model.gguf:
            return None if (vocabulary := read_vocabulary(model.gguf)).is_empty else vocabulary
        if tokenizer := source_tokenizer(model):
            return tokenizer.vocabulary
    return None
