"""The shape of a composed config. Its values live in `conf/`."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
)

from logitproof.backends.registry import BackendSettings
from logitproof.compare.causes import CAUSES
from logitproof.errors import suggestion
from logitproof.formats.sizes import parse_size
from logitproof.formats.validation import Closed
from logitproof.model.components import require_known
from logitproof.model.hub import Pin
from logitproof.model.synthetic import Recipe


def _listed(items: object) -> object:
    return items.split(",") if isinstance(items, str) else items


def _allowable(given: list[str]) -> list[str]:
    """Sorted, so that the same wishes in another order are the same run."""
    names, known = {name.strip().lower() for each in given for name in each.split(",")}, {*CAUSES, "inconclusive"}
    if unknown := names - known:
        raise ValueError(f"{min(unknown)!r} is no cause; {suggestion(min(unknown), known)}")
    return sorted(names)


class ModelSettings(Closed):
    path: str | None = None
    source: str | None = None
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    hub: Pin | None = None
    generated: Recipe | None = None
    upstream_model: str | None = None
    """Another name, which this profile stands for."""
    label: str | None = None
    """What to call the model in a run's name."""
    type: str = "f32"


class FetchSettings(Closed):
    name: Literal["fetch"]


class ConvertSettings(Closed):
    name: Literal["convert"]
    out: str | None


class TraceSettings(Closed):
    name: Literal["trace"]
    out: str
    prompts: str | None
    index: NonNegativeInt
    taps: list[str]
    max_tokens: PositiveInt


class VerifySettings(Closed):
    name: Literal["verify"]
    html: str | None
    prompts: str | None
    max_tokens: PositiveInt
    allow: Annotated[list[str], BeforeValidator(_listed), AfterValidator(_allowable)] = Field([])
    strict: bool = False


class ParitySettings(Closed):
    name: Literal["parity"]
    prompts: str | None


class AblateSettings(Closed):
    name: Literal["ablate"]
    prompts: str | None
    max_tokens: PositiveInt
    components: Annotated[list[str], BeforeValidator(_listed), AfterValidator(require_known)]
    ablation: Literal["zero", "mean"]
    device: str
    tf32: bool
    memory: Annotated[int | None, BeforeValidator(lambda size: None if size is None else parse_size(size))]
    html: str | None


class DeviceParitySettings(Closed):
    name: Literal["device_parity"]
    device: str


class CalibrateSettings(Closed):
    name: Literal["calibrate"]
    positive: str
    negative: str
    out: str
    layer: int | None
    strength: Annotated[float, Field(gt=0, le=1e6)] | None
    site: str | None
    hook: str | None
    mode: Literal["add", "project"]
    method: Literal["mean", "pca"]
    per_stream: bool
    max_tokens: PositiveInt
    new_tokens: PositiveInt
    html: str | None


class SteerSettings(Closed):
    name: Literal["steer"]
    vectors: Annotated[list[str], Field(min_length=1)]
    prompt: Annotated[str, Field(max_length=2**20)]
    alpha: FiniteFloat | None
    raw: bool
    any_model: bool
    new_tokens: PositiveInt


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
