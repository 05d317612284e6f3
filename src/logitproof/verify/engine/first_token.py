"""Checks that a trace starts as the model's texts do. Its steps can all be right on tokens that no user should send."""

from logitproof.engines.engine import Engine
from logitproof.model.model import ModelFiles
from logitproof.model.vocabulary import SENTENCEPIECE, read_vocabulary
from logitproof.results.findings import Differences, finding
from logitproof.verify.file.alone import readable_vocabulary

_REMEDY = "If the engine tokenized this prompt itself, make it put token {} once at the start of every text."


def compare_first_token(engine: Engine, source: ModelFiles | None) -> Differences:
    report, token_ids = Differences(), next(iter(engine.own_prompts.values()), None)
    # A trace that starts at a later position is not the start of a text.
    is_late = engine.positions is not None and engine.positions[0] > 0
    if not token_ids or is_late or (bos := _needed_bos(source or engine.model)) is None:
        return report
    if token_ids[0] != bos:
        detail = f"The model's texts start with BOS, token {bos}, and the trace starts with token {token_ids[0]}."
        report.warn(finding("engine", "bos", detail, position=0, remedy=_REMEDY.format(bos)))
    elif token_ids[1:2] == [bos]:
        detail = f"The trace starts with BOS, token {bos}, twice."
        report.warn(finding("engine", "bos", detail, position=1, remedy=_REMEDY.format(bos)))
    return report


def _needed_bos(model: ModelFiles) -> int | None:
    if model.gguf:
        vocabulary = read_vocabulary(model.gguf)
        by_default = vocabulary.add_bos is None and vocabulary.kind == SENTENCEPIECE
        return vocabulary.bos if vocabulary.add_bos or by_default or "bos" in vocabulary.forced_ends else None
    # A trace needs no tokenizer, so one that cannot be read does not stop it from being judged.
    original = readable_vocabulary(model)
    return original.bos if original and original.add_bos else None
