"""The shape of a composed config. Its values live in `conf/`."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from logitproof.backends.registry import BackendSettings
from logitproof.model.hub import Pin
from logitproof.model.synthetic import Recipe


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ModelSettings(_Settings):
    path: str | None = None
    source: str | None = None
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    hub: Pin | None = None
    generated: Recipe | None = None
    type: str


class FetchSettings(_Settings):
    name: Literal["fetch"]


class ConvertSettings(_Settings):
    name: Literal["convert"]
    out: str | None


class TraceSettings(_Settings):
    name: Literal["trace"]
    out: str
    prompts: str | None
    index: NonNegativeInt
    taps: list[str]
    max_tokens: PositiveInt


class VerifySettings(_Settings):
    name: Literal["verify"]
    html: str | None
    prompts: str | None
    max_tokens: PositiveInt


class ParitySettings(_Settings):
    name: Literal["parity"]
    prompts: str | None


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


class ContractSettings(_Settings):
    name: ContractCheck


class CorpusSettings(_Settings):
    name: Literal["malformed_corpus"]
    out: str


class PlantingSettings(_Settings):
    name: Literal["planted_faults"]
    seed: NonNegativeInt
    families: list[str] | None


OwnCheck = ContractSettings | CorpusSettings | PlantingSettings
"""Those that test logitproof itself."""
ModelCheck = FetchSettings | ConvertSettings | TraceSettings | VerifySettings | ParitySettings


class Settings(_Settings):
    model: ModelSettings
    backend: BackendSettings
    check: Annotated[ModelCheck | OwnCheck, Field(discriminator="name")]
    receipt: str | None = None
