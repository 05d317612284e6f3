"""The shape of a composed config. Its values live in `conf/`."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeInt,
)

from logitproof.ablation.checks import AblateSettings, DeviceParitySettings
from logitproof.engines.registry import BackendSettings
from logitproof.formats.validation import Closed
from logitproof.model.profile import ModelSettings
from logitproof.publish.checks import ConvertSettings, FetchSettings
from logitproof.steering.checks import CalibrateSettings, SteerSettings
from logitproof.verify.checks import ParitySettings, TraceSettings, VerifySettings

ContractCheck = Literal[
    "synthetic_operator_microcases",
    "synthetic_layer_taps",
    "three_way_oracle_independence",
    "cache_equivalence",
    "near_tie_logits",
    "fault_injection",
    "deterministic_regeneration",
    "artifact_schema_complete",
    "provenance_complete",
    "tokenizer_dual_source_agreement",
    "raw_prompt_identity",
    "real_candidate_conversion",
    "real_candidate_logits",
    "independent_reproduction",
]


class ContractSettings(Closed):
    name: ContractCheck


class CorpusSettings(Closed):
    name: Literal["malformed_corpus"]
    out: str


class PlantingSettings(Closed):
    name: Literal["planted_faults"]
    seed: NonNegativeInt
    families: list[str] | None


OwnCheck = ContractSettings | CorpusSettings | PlantingSettings
"""Those that test logitproof itself."""
ModelCheck = (
    FetchSettings
    | ConvertSettings
    | TraceSettings
    | VerifySettings
    | ParitySettings
    | AblateSettings
    | DeviceParitySettings
    | CalibrateSettings
    | SteerSettings
)


class Settings(Closed):
    model: ModelSettings
    backend: BackendSettings
    check: Annotated[ModelCheck | OwnCheck, Field(discriminator="name")]
    receipt: str | None = None
    replay: bool = True
