"""What the census knows of one architecture. It is kept as `NAME.json`, so that a run can be resumed."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from logitproof.formats.files import read_json_object, write_json
from logitproof.formats.validation import Closed, validated
from logitproof.results.findings import Finding
from logitproof.results.result import Verdict

TYPES = ("F32", "Q8_0", "Q4_0")


class FileVerdict(Closed):
    verdict: Verdict | Literal["refused", "crashed"]
    findings: list[Finding] = Field(default=[])
    warnings: list[Finding] = Field(default=[])
    """These are the warnings about what the model computes."""
    reason: str | None = None
    """This says why the verdict is neither a pass nor a failure."""


class CensusEntry(Closed):
    architecture: str
    recipe: str
    """This is the hash of the config, and of the versions of the programs that made the pair."""
    gguf_architecture: str | None = None
    not_made: str | None = None
    """This says why there is no pair."""
    code: str | None = None
    """This is the hash of the code that gave the outcomes."""
    outcomes: dict[str, FileVerdict] = Field(default={})

    @property
    def standing(self) -> Literal["no pair", "crashed", "differs", "inconclusive", "agrees"]:
        verdicts = {outcome.verdict for outcome in self.outcomes.values()}
        if self.not_made:
            return "no pair"
        if "crashed" in verdicts:
            return "crashed"
        if "fail" in verdicts:
            return "differs"
        return "agrees" if verdicts == {"pass"} else "inconclusive"

    @classmethod
    def read(cls, folder: Path, architecture: str) -> Self | None:
        path = folder / f"{architecture}.json"
        return validated(cls, read_json_object(path), str(path)) if path.is_file() else None

    def write(self, folder: Path) -> None:
        write_json(folder / f"{self.architecture}.json", self.model_dump())


def file_of(source: Path, type_name: str) -> Path:
    return source.with_name(f"{source.name}.gguf" if type_name == "F32" else f"{source.name}-{type_name}.gguf")
