"""What a GGUF shows by itself, with no source to compare it with."""

from contextlib import ExitStack

import numpy as np

from logitproof.checks.probes import DEFAULT_PROBES, open_tokenizer, tokenizer_probes
from logitproof.compare.costs import Run
from logitproof.compare.findings import Blame, Differences, FileFault, Finding, finding
from logitproof.compare.logits import log_probabilities
from logitproof.compare.stops import unheeded_end_of_turn
from logitproof.compare.templates import broken_templates
from logitproof.errors import InputError, LoadError
from logitproof.formats.gguf_cursor import MalformedGGUF
from logitproof.formats.prompts import read_prompts
from logitproof.model.config_keys import sounds_mathematical
from logitproof.model.loadability import load_obstacles
from logitproof.model.model import Model, ModelFiles
from logitproof.model.vocabulary import read_vocabulary

NO_SOURCE = "The file against its source: without one, a wrong conversion looks the same to both sides."
_PROSE, _PROSE_TOKENS = "long", 128
# docs/tolerances.md gives the perplexities of sound and of broken files.
_MOST_PERPLEXITY = 1000.0


def header_faults(file: ModelFiles, contradiction: MalformedGGUF | None = None) -> Differences:
    """What keeps llama.cpp from loading the file, and what had to be assumed or left unread."""
    differences = Differences()
    if file.gguf is None:
        return differences
    if obstacles := list(load_obstacles(file.gguf)):
        problems, remedies = zip(*((each.problem, each.remedy) for each in obstacles), strict=True)
        differences.fail(finding("file", "metadata", " ".join(problems), remedy=" ".join(remedies)))
    elif contradiction:
        problem = str(contradiction).removeprefix(f"{contradiction.path}: ")
        differences.fail(finding("file", "metadata", f"The file contradicts itself at {problem}."))
    if file.gguf.adaptation:
        detail = f"llama.cpp alone does not load this file. It was read as Ollama reads it: {file.gguf.adaptation}."
        differences.warn(
            finding("file", "metadata", detail, remedy="Run it in Ollama, or convert again for llama.cpp.")
        )
    return differences


def refusal(error: LoadError, file: ModelFiles) -> Finding:
    """It is the file's fault, unless llama.cpp only lacks a place for tensors that the reference can run."""
    has_biases = isinstance(file, Model) and any(name.endswith(".bias") for name in file.weights.lazy)
    blame: Blame = "engine" if has_biases and "wrong number of tensors" in str(error) else "file"
    return finding(blame, "metadata", f"{error}".rstrip(".") + ".")


def unread_key_warnings(model: Model) -> Differences:
    """Such a key changes nothing here, but it may show that the model's authors compute something else."""
    differences, owner = Differences(), "file" if model.gguf else "source's config.json"
    notable = [key for key in model.unread_keys if model.gguf or sounds_mathematical(key)]
    if notable:
        detail = (
            f"The {owner} sets {', '.join(notable)}, which neither llama.cpp nor transformers reads for this family."
        )
        remedy = "Nothing, unless the model comes with code of its own that reads it."
        differences.warn(finding("file", "metadata", detail, remedy=remedy))
    for key in sorted(set(model.unread_keys) - set(notable)):
        differences.skip(f"The key {key!r} of config.json, which transformers does not compute with.")
    return differences


def chat_faults(file: ModelFiles, compared: Differences | None = None) -> Differences:
    """`compared` is what a source showed. A flaw that it does not explain is the source's own, and only a warning."""
    if file.gguf is None:
        return Differences()
    vocabulary = read_vocabulary(file.gguf)
    flaws = list(broken_templates(vocabulary, [each for each in tokenizer_probes() if each.messages]))
    if not (flaws or vocabulary.is_empty or file.pooling):
        flaws += filter(None, [unheeded_end_of_turn(vocabulary)])
    if compared and compared.failed("eos", "chat_template", "vocabulary", "special_token"):
        return Differences()
    return Differences([FileFault(each, warning=compared is not None) for each in flaws])


def prose_perplexity(file: ModelFiles, run: Run) -> tuple[Differences, dict[str, float]]:
    """A broken conversion usually predicts plain English far worse than even a small model does."""
    differences = Differences()
    text = next(each.text for each in read_prompts(DEFAULT_PROBES) if each.name.startswith(_PROSE))
    with ExitStack() as stack:
        try:
            tokenizer = open_tokenizer(file, None, stack)
        except InputError:
            tokenizer = None
        token_ids = (
            tokenizer.encode(text or "", True)[: min(_PROSE_TOKENS, file.spec.context_length)] if tokenizer else []
        )
    if len(token_ids) < 2 or file.spec.token_problem(token_ids):
        return differences, {}
    with np.errstate(all="ignore"):
        predicted = [log_probabilities(row)[token] for row, token in zip(run(token_ids), token_ids[1:], strict=False)]
        perplexity = float(np.exp(-np.mean(predicted)))
    measured = f"Its perplexity on {len(token_ids)} tokens of plain English prose is {perplexity:,.0f}"
    # A small vocabulary keeps even random guesses below the usual limit.
    if perplexity > (limit := min(_MOST_PERPLEXITY, file.spec.vocab_size / 2)):
        detail = f"{measured}, and a working model's is rarely above {limit:,.0f}."
        remedy = "Verify it with --source, which finds the cause. A model that only ever saw chats can also do this."
        differences.warn(finding("file", "unknown", detail, remedy=remedy))
    elif np.isfinite(perplexity):
        differences.summary.append(f"{measured}.")
    return differences, {"file.perplexity": perplexity}
