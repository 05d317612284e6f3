"""A check is one object: its settings, the files that it reads and writes, and how it runs."""

from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from logitproof.engines.probes import prompt_file
from logitproof.engines.registry import BackendSettings
from logitproof.formats.prompts import read_prompts
from logitproof.formats.validation import Closed
from logitproof.locations import user_path
from logitproof.model.model import ModelFiles
from logitproof.model.opening import Admits
from logitproof.model.subject import GenericSubject, Subject
from logitproof.results.result import CheckResult

Role = Literal[
    "model", "source", "prompts", "trace", "engine", "positive", "negative", "vectors", "files", "text", "imatrix"
]
Inputs = dict[Role, tuple[Path, ...]]

HTML_FILE, MARKDOWN_FILE, QUALITY_PLOT, JUNIT_FILE = "report.html", "quality.md", "quality.png", "junit.xml"
RELEASE_FILE = "release.md"


@dataclass(frozen=True)
class Context:
    """Holds what a check is given besides its own settings."""

    subject: Subject | GenericSubject
    backend: BackendSettings
    type_name: str
    resume_state: Path | None = None
    """A resumable check saves its progress in this file."""
    others: dict[str, ModelFiles] = field(default_factory=dict)
    """These are the models that the check's `other_models` names."""

    @property
    def native(self) -> Subject:
        """Returns the subject of a check that takes only native families."""
        assert isinstance(self.subject, Subject)
        return self.subject


class BaseCheck(Closed):
    """A subclass also inherits its settings, from its package's `settings.py`, which the work imports too.

    The settings `prompts`, `out`, `html` and `device` mean the same in every check, and are handled here.
    """

    name: Any
    """The settings class gives it one literal value."""

    uses_backend: ClassVar[bool] = False
    replayable: ClassVar[bool] = True

    def is_replayable(self) -> bool:
        return self.replayable

    @property
    def package(self) -> str:
        """Names the package that defines the check, which decides what its code hash covers."""
        return type(self).__module__.split(".")[1]

    def inputs(self) -> Inputs:
        """Lists the files that the check reads besides the model's, the source's and the backend's."""
        return {"prompts": (prompt_file(self.prompts),)} if hasattr(self, "prompts") else {}

    def require_inputs(self) -> None:
        """Refuses a bad input before any model is downloaded or hashed."""
        for paths in self.inputs().values():
            for path in paths:
                read_prompts(path)

    def copies(self) -> dict[str, Path]:
        """Maps each report that the user wants a copy of, by its name in the result's folder, to where it goes."""
        return {HTML_FILE: user_path(html)} if (html := getattr(self, "html", None)) else {}


class SuiteCheck(BaseCheck):
    """Judges an engine on models that the check opens itself, so the run has no model of its own."""

    uses_backend = True

    @abstractmethod
    def run(self, backend: BackendSettings) -> CheckResult: ...

    @abstractmethod
    def model_files(self) -> list[Path]:
        """Lists the files of those models, which no output may replace."""


class Check(BaseCheck):
    """Works on the run's model."""

    takes_generic_family: ClassVar[bool] = False
    judges_files: ClassVar[bool] = False
    """Such a check takes a GGUF as the source, and gives a verdict on a file that contradicts itself."""
    resumable: ClassVar[bool] = False

    @abstractmethod
    def run(self, context: Context) -> CheckResult:
        """Imports its work only when called, so that a replay does not wait for PyTorch."""

    @property
    def admits(self) -> Admits:
        if getattr(self, "reference", None) == "transformers":
            return "any_as_generic"
        return "malformed" if self.judges_files else "generic" if self.takes_generic_family else "native"

    @property
    def reads_weights(self) -> bool:
        """Says whether the files that hold weights must be downloaded and hashed."""
        return True

    def needs_gguf(self, backend: BackendSettings) -> bool:
        """Says whether a profile stands for its GGUF, with the checkpoint as its source."""
        return False

    def type_name(self, context: Context) -> str | None:
        """Returns the weight type that the settings choose, or None if the model's files decide it."""
        return context.type_name if context.subject.profile else None

    def other_models(self) -> list[str]:
        """Names the models that the check compares with its own."""
        return []

    def outputs(self, context: Context) -> list[Path]:
        """Lists the files that the check writes outside its result's folder."""
        return [user_path(out)] if (out := getattr(self, "out", None)) is not None else []

    def decisive(self, context: Context) -> dict[str, Any]:
        """Returns what decides the result besides the settings, the inputs and the code."""
        if (device := getattr(self, "device", "cpu")) == "cpu":
            return {}
        from logitproof.engines.streamed.device import Device

        # The kind of card counts, and its number does not.
        return {"check.device": Device(device).name}
