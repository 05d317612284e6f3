"""The interface through which the engine leg uses a reference."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from logitproof.engines.engine import Engine
from logitproof.engines.feeds import PLAIN, Feed
from logitproof.errors import EngineError, LoadError
from logitproof.progress import Advance
from logitproof.results.findings import Finding, finding
from logitproof.verify.engine.experts import ExpertCoverage
from logitproof.verify.file.alone import refusal
from logitproof.verify.legs import LegReport, PromptOutputs

Outputs = Mapping[str, PromptOutputs]
"""What the file leg has computed of each prompt."""


@dataclass(frozen=True, eq=False)
class EngineRun:
    """One prompt, given to the engine in one way."""

    prompt: str
    token_ids: list[int]
    feed: Feed = PLAIN


class ReferenceModel(ABC):
    """Computes what one engine should have computed, compares the two, and explains the differences."""

    name: str
    compares: str
    """What is compared, as a plural noun."""
    takes_runs_together = False
    """It judges several runs at once, so that they share each block's weights."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.seen, self.experts = engine, LegReport(), ExpertCoverage()
        self.crash: Finding | None = None

    @abstractmethod
    def judge(self, runs: Sequence[EngineRun], advance: Advance, known: Outputs) -> list[EngineRun]:
        """Runs the engine, adds the comparisons to `seen`, and returns the runs that were judged to their end.

        `known` holds the file's outputs where the file leg has already computed them.
        """

    @abstractmethod
    def causes(self) -> set[str]:
        """Returns the causes of the faults so far, without those that the user allows."""

    @abstractmethod
    def findings(self, file: LegReport, kl: float | None) -> LegReport:
        """Returns the faults and the doubts. `kl` is the engine's mean KL against this reference."""

    @abstractmethod
    def file_leg(self, file: LegReport, engine_leg: LegReport) -> LegReport:
        """Returns the file leg's report with what the engine's runs have added to its faults."""

    def review(self) -> bool:
        """Looks back over the plain runs. Returns True if it has adopted an allowed fault, and needs them again."""
        return False

    def review_feeds(self) -> bool:
        """Does the same for a harmless difference that is so small that only another feed has shown it."""
        return False

    def declaring(self, declaration: Mapping[str, str]) -> "ReferenceModel | None":
        """Returns a new reference for the engine with this rounding declared, if every tap is then within its limit."""
        return None

    @contextmanager
    def catching_a_crash(self, prompt: str) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            crash = finding("engine", "unknown", f"On {prompt!r}, {error}")
            self.crash = refusal(error, self.engine.model) if isinstance(error, LoadError) else crash
            self.seen.inconclusive(f"The engine's steps, from {prompt!r} on: {error}")
