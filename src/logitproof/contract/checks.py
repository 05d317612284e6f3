"""The checks that test logitproof itself."""

import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import NonNegativeInt, PositiveInt

from logitproof.check import Check, Context
from logitproof.errors import InputError
from logitproof.evidence.identity import identify_environment, identify_shipped_settings
from logitproof.formats.conf import read_conf
from logitproof.formats.options import PathOption
from logitproof.locations import user_path
from logitproof.model.subject import Subject
from logitproof.results.result import CheckResult

_ON_REAL = Literal[
    "provenance_complete",
    "tokenizer_dual_source_agreement",
    "raw_prompt_identity",
    "real_candidate_conversion",
    "real_candidate_logits",
]
ContractName = Literal[
    "synthetic_operator_microcases",
    "synthetic_layer_taps",
    "three_way_oracle_independence",
    "cache_equivalence",
    "near_tie_logits",
    "fault_injection",
    "deterministic_regeneration",
    "artifact_schema_complete",
    _ON_REAL,
    "independent_reproduction",
]
"""Each is the name of a function in one of the contract's modules."""


class _OwnCheck(Check):
    def decisive(self, context: Context) -> dict[str, Any]:
        profile = context.subject.profile
        return {
            "pin": profile and profile.model_dump(include={"hub", "generated"}),
            "environment": identify_environment().sha256,
            "shipped": identify_shipped_settings(),
        }

    def _require_synthetic(self, subject: Subject) -> None:
        from logitproof.contract.fixtures import SYNTHETIC

        if not subject.profile or subject.profile.model_dump(exclude_none=True) != read_conf("model", SYNTHETIC):
            raise InputError(f"{self.name} runs on model={SYNTHETIC} as it is pinned")


class ContractCheck(_OwnCheck):
    name: ContractName

    def run(self, context: Context) -> CheckResult:
        from logitproof.contract import injection, microcases, oracles, real, records, regeneration, tokenization
        from logitproof.contract.claims import Claims

        modules = (injection, microcases, oracles, real, records, regeneration, tokenization)
        prove = next(getattr(module, self.name) for module in modules if hasattr(module, self.name))
        if self.name not in get_args(_ON_REAL):
            self._require_synthetic(context.native)
        elif context.native.model.gguf:
            raise InputError(f"{self.name} takes a checkpoint, which it converts itself")
        with tempfile.TemporaryDirectory() as scratch:
            prove(claims := Claims(), context.native, Path(scratch))
        return claims.finish(self.name)


class CorpusCheck(_OwnCheck):
    name: Literal["malformed_corpus"]
    out: Annotated[str, PathOption("The folder to write the corpus to.")]

    # The corpus is a folder, which no manifest lists and so no replay could bring back.
    replayable = False

    def outputs(self, context: Context) -> list[Path]:
        return []

    def run(self, context: Context) -> CheckResult:
        from logitproof.contract.claims import Claims
        from logitproof.contract.malformed import malformed_corpus

        self._require_synthetic(context.native)
        malformed_corpus(claims := Claims(), context.native.model, user_path(self.out))
        return claims.finish(self.name)


class PlantingCheck(_OwnCheck):
    name: Literal["planted_faults"]
    seed: NonNegativeInt
    families: list[str] | None
    reference: Literal["transformers"] | None
    sample: PositiveInt | None

    def run(self, context: Context) -> CheckResult:
        from logitproof.contract.planting.trials import planted_faults, planted_on_general_path

        if self.reference:
            return planted_on_general_path(self.families, self.seed, self.sample)
        if self.sample:
            raise InputError("check.sample takes check.reference=transformers")
        return planted_faults(self.families, self.seed)


class CensusCheck(_OwnCheck):
    name: Literal["census"]
    architectures: list[str] | None
    out: Annotated[str, PathOption("The folder that keeps the pairs and their outcomes.")]
    table: Annotated[str, PathOption("The Markdown file to write.")]

    # It resumes from its own folder instead.
    replayable = False

    def outputs(self, context: Context) -> list[Path]:
        return [user_path(self.table)]

    def run(self, context: Context) -> CheckResult:
        from logitproof.contract.census.run import census

        return census(self.architectures, user_path(self.out), user_path(self.table))
