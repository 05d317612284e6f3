"""Runs one of the contract's checks."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from logitproof.contract import injection, malformed, microcases, oracles, real, records, regeneration, tokenization
from logitproof.contract.claims import Claims
from logitproof.contract.fixtures import SYNTHETIC
from logitproof.errors import InputError
from logitproof.evidence.settings import CorpusSettings, PlantingSettings, Settings
from logitproof.formats.conf import read_conf
from logitproof.locations import user_path
from logitproof.model.subject import GenericSubject, Subject
from logitproof.results.result import Result

Check = Callable[[Claims, Subject, Path], None]

_ON_SYNTHETIC: tuple[Check, ...] = (
    microcases.synthetic_operator_microcases,
    oracles.synthetic_layer_taps,
    oracles.three_way_oracle_independence,
    oracles.cache_equivalence,
    oracles.near_tie_logits,
    injection.fault_injection,
    regeneration.deterministic_regeneration,
    records.artifact_schema_complete,
    regeneration.independent_reproduction,
)
_ON_REAL: tuple[Check, ...] = (
    records.provenance_complete,
    tokenization.tokenizer_dual_source_agreement,
    tokenization.raw_prompt_identity,
    real.real_candidate_conversion,
    real.real_candidate_logits,
)
_CHECKS = {check.__name__: check for check in (*_ON_SYNTHETIC, *_ON_REAL)}


def run_contract_check(settings: Settings, subject: Subject | GenericSubject) -> Result:
    assert isinstance(subject, Subject)
    if isinstance(settings.check, PlantingSettings):
        from logitproof.contract.planting.trials import planted_faults

        return planted_faults(settings.check)
    name, claims = settings.check.name, Claims()
    if _CHECKS.get(name) in _ON_REAL:
        if subject.model.gguf:
            raise InputError(f"{name} takes a checkpoint, which it converts itself")
    elif not subject.profile or subject.profile.model_dump(exclude_none=True) != read_conf("model", SYNTHETIC):
        raise InputError(f"{name} runs on model={SYNTHETIC} as it is pinned")
    if isinstance(settings.check, CorpusSettings):
        malformed.malformed_corpus(claims, subject.model, user_path(settings.check.out))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            _CHECKS[name](claims, subject, Path(scratch))
    return claims.finish(name)
