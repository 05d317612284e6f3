"""Compares what a checkpoint stores besides its weights with the checkpoint that it was made from."""

import filecmp
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gguf import TokenType

from logitproof.engines.probes import Probes, tokenizer_probes
from logitproof.errors import EngineError, UnsupportedError
from logitproof.model.chat import renderable_chats
from logitproof.model.model import ModelFiles
from logitproof.model.modules import further_modules, module_files, modules_folder
from logitproof.model.pretokenizers import splitting_sample
from logitproof.model.source_tokenizer import source_tokenizer
from logitproof.model.tokenizer import SourceTokenizer
from logitproof.model.vocabulary import TEMPLATE_KEY
from logitproof.results.causes import remedy as usual_remedy
from logitproof.results.findings import Differences, FileFault, finding
from logitproof.verify.file.declared import compare_context_and_pooling
from logitproof.verify.file.tokenizer.stops import named_tokens
from logitproof.verify.file.tokenizer.templates import compare_templates
from logitproof.verify.file.tokenizer.vocabularies import first_mismatch

_COPY = "Copy the source's tokenizer files, chat template and generation_config.json into the checkpoint."
_PACK_AGAIN = "Check that the source is the revision that the checkpoint was made from, and quantize it again."
_REPACK = (
    "Quantize again with the format's own packer. For GPTQ, check that config.json has the right checkpoint_format."
)
_REPLACED = "transformers replaces the source's own rules in the same way, so engines that use it see no difference."
_CONFIG = "Give the checkpoint's config.json the source's values."


def with_checkpoint_remedies(faults: list[FileFault]) -> list[FileFault]:
    """Replaces each cause's usual remedy, which speaks of a GGUF."""

    def mended(fault: FileFault) -> FileFault:
        found = fault.finding
        remedy = _CONFIG if fault.ops else _REPACK if found.cause == "block_layout" else _PACK_AGAIN
        is_usual = found.remedy == usual_remedy("file", found.cause)
        return replace(fault, finding=replace(found, remedy=remedy)) if is_usual else fault

    return list(map(mended, faults))


def compare_side_files(source: ModelFiles, file: ModelFiles, probes: Probes) -> Differences:
    """Compares the context length, the pooling, the tokenizer and the chat templates."""
    differences = compare_context_and_pooling(source, file)
    if further_modules(source.path) or further_modules(file.path):
        theirs, ours = modules_folder(source.path), modules_folder(file.path)
        names = {name for each in (theirs, ours) for name in module_files(each) if (each / name).is_file()}
        if len(filecmp.cmpfiles(theirs, ours, names, shallow=False)[0]) < len(names):
            differences.inconclusive("The modules that follow the model: their files are not the same as the source's.")
    try:
        original, copy = source_tokenizer(source), source_tokenizer(file)
    except UnsupportedError as error:
        differences.inconclusive(f"The tokenizer, because it cannot be read: {str(error).partition(': ')[2]}.")
        return differences
    if original and copy:
        differences.add(_compare_tokenizers(original, copy, probes))
    elif original or copy:
        differences.inconclusive(f"The tokenizer: the {'file' if original else 'source'} has none.")
    else:
        differences.skip("The tokenizer: neither checkpoint has one.")
    return differences


def _compare_tokenizers(source: SourceTokenizer, file: SourceTokenizer, probes: Probes) -> Differences:
    differences, wanted, found = Differences(), source.vocabulary, file.vocabulary
    prompts = [*tokenizer_probes(), *probes.prompts]
    texts = [splitting_sample(), *(each.text for each in prompts if each.text)]
    texts += [text for _, text in renderable_chats(wanted, prompts)]
    encode = partial(source.encode, add_special=False)

    def fail(cause: str, detail: str, token_ids: tuple[list[int], list[int]] | None = None) -> None:
        differences.fail(finding("file", cause, detail, remedy=_COPY), token_ids)

    # transformers may give the tokens that its class expects to ids that the source does not use.
    unused = {token for token, kind in enumerate(wanted.token_types) if kind == TokenType.UNUSED}
    if added := sorted(token for token in unused if found.type_of(token) != TokenType.UNUSED):
        detail = f"The file adds tokens that the source does not have, such as {named_tokens(found, added[:1])}."
        differences.warn(finding("file", "vocabulary", detail, remedy=_COPY))
    own = {
        key: [getattr(wanted if token in unused else found, key)[token] for token in range(len(found.tokens))]
        for key in ("tokens", "token_types")
    }
    found = found.model_copy(update=own)
    if wanted.tokens != found.tokens:
        fail("vocabulary", f"The vocabularies first differ at token {first_mismatch(wanted.tokens, found.tokens)}.")
    elif wanted.merges and found.merges and wanted.merges != found.merges:
        fail("vocabulary", f"The merge lists first differ at index {first_mismatch(wanted.merges, found.merges)}.")
    elif text := min((x for x in texts if encode(x) != file.encode(x, add_special=False)), key=len, default=None):
        cause = "pretokenizer" if source.normalized(text) == file.normalized(text) else "normalization"
        ids = encode(text), file.encode(text, add_special=False)
        detail = f"The text {text[:60]!r} gets other ids than in the source, from token {first_mismatch(*ids)} on."
        if _is_as_transformers_loads(source, file, texts):
            differences.warn(finding("file", cause, f"{detail} {_REPLACED}", remedy=_COPY))
        else:
            fail(cause, detail, ids)
    if (
        not differences.failed()
        and (ends := [each.encode("", add_special=True) for each in (source, file)])[0] != ends[1]
    ):
        cause = "eos" if ends[0][:1] == ends[1][:1] or wanted.add_eos != found.add_eos else "bos"
        fail(cause, f"The file adds the tokens {ends[1]} to each text, and the source {ends[0]}.")
    if not differences.failed() and wanted.token_types != found.token_types:
        token = named_tokens(wanted, [first_mismatch(wanted.token_types, found.token_types)])
        fail("special_token", f"The token {token} is special on only one side.")
    # A packer may add the tokens of config.json to those that end generation.
    if not set(source.stop_tokens) <= set(file.stop_tokens) <= {*source.stop_tokens, *source.stale_stop_tokens}:
        stops = [named_tokens(each.vocabulary, each.stop_tokens) or "no token" for each in (file, source)]
        fail("eos", f"Generation stops at {stops[0]} in the file and at {stops[1]} in the source.")
    templates = compare_templates(wanted, found, prompts, encode, known=differences)
    for fault in templates.faults:
        fail(fault.finding.cause, fault.finding.detail.replace(TEMPLATE_KEY, "chat_template"), fault.token_ids)
    differences.add(replace(templates, faults=[]))
    if not differences.faults:
        differences.summary.append(f"The tokenizer has the source's tokens, and gives its ids for {len(texts)} texts.")
    return differences


def _is_as_transformers_loads(source: SourceTokenizer, file: SourceTokenizer, texts: list[str]) -> bool:
    """Says whether the file holds the tokenizer that transformers makes of the source's, which packers then save."""
    from logitproof.engines.transformers_loading import read_tokenizer

    with suppress(EngineError):
        loaded = read_tokenizer(source.path.parent)
        return all(loaded.encode(x, add_special_tokens=False) == file.encode(x, add_special=False) for x in texts)
    return False
