"""Plants faults, and requires each to show first at its own checkpoint."""

from contextlib import closing
from pathlib import Path

from gguf import TokenType

from logitproof.contract.claims import Claims, compare_traces, first_difference
from logitproof.contract.fixtures import REAL, full_prompt, tokenizer_of, variant, vocabulary_file
from logitproof.engines.llamacpp.tokenizer import LlamaCppTokenizer
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.evidence.resolve import resolve_name
from logitproof.formats.stored import Array
from logitproof.model.model import NativeModel
from logitproof.model.subject import Subject
from logitproof.verify.diagnosis.catalogue import attention, norms, positions, tensors
from logitproof.verify.file.tokenizer.vocabularies import compare_vocabularies
from logitproof.verify.judges.faults import Fault
from logitproof.verify.judges.spans import rerun, whole_pass

# Not <|im_end|>, which llama.cpp repairs by name when it loads a file.
_CONTROL_TOKEN = "<repo_name>"


def fault_injection(claims: Claims, subject: Subject, scratch: Path) -> None:
    model = subject.model
    untied = variant(model, scratch / "untied", {"logits": model.weights["embed"][::-1]})
    planted: list[tuple[NativeModel, Fault, str | None]] = [
        (model, Fault("no fault", "", lambda *_: None), None),
        (model, attention.no_mask(), "blk.0.scores"),
        (model, norms.changed_epsilon(None, 1e-6), "blk.0.attn_norm"),
        (untied, tensors.ignored_head(), "logits"),
    ]
    for layer in range(model.extent.layers):
        planted += [
            (model, tensors.transposed("q").within(layer), f"blk.{layer}.q"),
            (model, positions.shifted_positions("q_rope", 1).within(layer), f"blk.{layer}.q_rope"),
            (model, positions.adjacent_pairing().within(layer), f"blk.{layer}.q_rope"),
            (model, attention.swapped_cache_write(model.graph).within(layer), f"blk.{layer}.cache_k"),
        ]
    token_ids = full_prompt(model)
    for sound, fault, checkpoint in planted:
        expected = NumpyBackend(sound).trace(token_ids, start=0)
        comparisons = compare_traces(fault.cause, expected, _faulty_trace(sound, fault, token_ids))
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
    ids, causes = {"source": source.encode(text, add_special=False)}, {}
    for name, file in files.items():
        with closing(LlamaCppTokenizer(file)) as tokenizer:
            ids[name] = tokenizer.encode(text, add_special=False)
            causes[name] = [found.finding.cause for found in compare_vocabularies(source, tokenizer.vocabulary)]
    claims.require(ids["sound"] == ids["source"] and token in ids["source"], f"{_CONTROL_TOKEN} is one token in {REAL}")
    claims.require(token not in ids["faulty"], "a control token typed as normal shows in the token ids")
    claims.require(causes == {"sound": [], "faulty": ["special_token"]}, "it is named special_token")
    claims.result.attachments["control_token"] = {"origin": real.origin and real.origin.model_dump(), "token_ids": ids}


def _faulty_trace(model: NativeModel, fault: Fault, token_ids: list[int]) -> dict[str, Array]:
    trace: dict[str, Array] = {}
    whole = whole_pass(model.graph, token_ids)
    rerun(NumpyBackend(model), whole, lambda call, value: trace.setdefault(call.step.tap, value), [fault])
    return trace
