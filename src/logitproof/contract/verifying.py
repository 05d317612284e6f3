"""Runs `verify` in this process, without recording a run."""

from pathlib import Path

from logitproof.evidence.resolve import resolve
from logitproof.evidence.settings import settings_for
from logitproof.results.result import CheckResult


def verified(path: Path, source: Path | None, engine: str | Path, **options: object) -> CheckResult:
    settings = settings_for("verify", {"path": path, "source": source, "engine": engine, **options})
    return settings.check.run(resolve(settings))
