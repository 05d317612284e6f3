"""A broken conversion usually predicts plain English far worse than even a small model does."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress

import numpy as np

from logitproof.engines.probes import DEFAULT_PROBES, open_tokenizer
from logitproof.errors import EngineError, InputError
from logitproof.formats.prompts import read_prompts
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.model.model import ModelFiles
from logitproof.results.findings import finding
from logitproof.results.logits import log_probabilities
from logitproof.verify.legs import LegReport


def prose_ids(file: ModelFiles, max_tokens: int) -> list[int]:
    """Returns the built-in story's ids, or none if the model predicts no text or its tokenizer does not run."""
    text = next(each.text for each in read_prompts(DEFAULT_PROBES) if each.name.startswith("long"))
    with ExitStack() as stack, suppress(InputError, EngineError):
        if file.gguf and not file.pooling and (tokenizer := open_tokenizer(file, None, stack)):
            token_ids = tokenizer.encode(text or "", add_special=True)[: min(max_tokens, file.extent.context_length)]
            return [] if len(token_ids) < 2 or file.extent.token_problem(token_ids) else token_ids
    return []


def judge_perplexity(token_ids: list[int], logits: Iterable[Array]) -> LegReport:
    """Takes each position's logits, which need not be held all at once."""
    vocab_size, predicted = 0, []
    with np.errstate(all="ignore"):
        for row, token in zip(logits, token_ids[1:], strict=False):
            vocab_size = len(row)
            predicted.append(log_probabilities(row)[token])
        perplexity = float(np.exp(-np.mean(predicted)))
    report = LegReport(metrics={"file.perplexity": perplexity})
    measured = f"The file's perplexity on {len(token_ids)} tokens of plain English prose is {perplexity:,.0f}"
    # A small vocabulary keeps even random guesses below the usual limit.
    limit = min(threshold("file.most_perplexity"), vocab_size * threshold("file.most_perplexity_by_vocabulary"))
    if perplexity <= limit:
        report.summary.append(f"{measured}.")
    else:
        detail = f"{measured}, and a working model's is rarely above {limit:,.0f}."
        remedy = "Verify it with --source, which finds the cause. A model tuned hard for chat can also do this."
        report.warn(finding("file", "unknown", detail, remedy=remedy))
    return report
