"""Plants faults, and requires each to show first at its own checkpoint."""

from contextlib import closing
from pathlib import Path

from gguf import TokenType

from logitproof.backends.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.backends.numpy_backend import NumpyBackend
from logitproof.checks.resolve import Subject, resolve_name
from logitproof.compare import faults
from logitproof.compare.vocabularies import compare_vocabularies
from logitproof.contract.claims import Claims, compare_traces, first_difference
from logitproof.contract.fixtures import REAL, full_prompt, tokenizer_of, variant, vocabulary_file
from logitproof.model.model import Model

# Not <|im_end|>, which llama.cpp repairs by name when it loads a file.
_CONTROL_TOKEN = "<repo_name>"


def fault_injection(claims: Claims, subject: Subject, scratch: Path) -> None:
    model = subject.model
    untied = variant(model, scratch / "untied", {"logits": model.weights["embed"][::-1]})
    planted: list[tuple[Model, faults.Fault, str | None]] = [
        (model, faults.Fault("no fault", model), None),
        (model, faults.no_mask(model), "blk.0.scores"),
        (model, faults.changed_epsilon(model, 1e-6), "blk.0.attn_norm"),
        (untied, faults.ignored_head(untied), "logits"),
    ]
    for layer in range(model.spec.layers):
        planted += [
            (model, faults.transposed(model, f"blk.{layer}.q"), f"blk.{layer}.q"),
            (model, faults.late_queries(model, layer), f"blk.{layer}.q_rope"),
            (model, faults.adjacent_pairing(model, layer), f"blk.{layer}.q_rope"),
            (model, faults.swapped_cache_write(model, layer), f"blk.{layer}.cache_k"),
        ]
    token_ids = full_prompt(model)
    for sound, fault, checkpoint in planted:
        expected = NumpyBackend(sound).trace(token_ids, start=0)
        actual = NumpyBackend(fault.model).trace(token_ids, edits=fault.edits, start=0)
        comparisons = compare_traces(fault.cause, expected, actual)
        first = first_difference(comparisons)
        claims.require(first == checkpoint, f"{fault.cause} shows first at {checkpoint} (seen: {first})")
        claims.require(comparisons[-1].within_limit == (checkpoint is None), f"the logits tell {fault.cause} as it is")
    _mistyped_control_token(claims, scratch)


def _mistyped_control_token(claims: Claims, scratch: Path) -> None:
    real = resolve_name(REAL)
    source = tokenizer_of(real.model)
    text = f"Copy {_CONTROL_TOKEN} twice."
    token = source.vocabulary.tokens.index(_CONTROL_TOKEN)
    mistyped = list(source.vocabulary.token_types)
    mistyped[token] = int(TokenType.NORMAL)
    files = {
        "sound": vocabulary_file(real.model, scratch / "sound.gguf"),
        "faulty": vocabulary_file(real.model, scratch / "faulty.gguf", token_types=mistyped),
    }
    ids, causes = {"source": source.encode(text, False)}, {}
    for name, file in files.items():
        with closing(LlamaCppTokenizer(file)) as tokenizer:
            ids[name] = tokenizer.encode(text, False)
            causes[name] = [found.cause for found in compare_vocabularies(source, tokenizer.vocabulary, [])]
    claims.require(ids["sound"] == ids["source"] and token in ids["source"], f"{_CONTROL_TOKEN} is one token in {REAL}")
    claims.require(token not in ids["faulty"], "a control token typed as normal shows in the token ids")
    claims.require(causes == {"sound": [], "faulty": ["special_token"]}, "it is named special_token")
    claims.result.attachments["control_token"] = {"origin": real.origin and real.origin.model_dump(), "token_ids": ids}
