"""Reports a profile's pinned files, which resolving the profile has fetched and checked."""

from pathlib import Path

from logitproof.errors import InputError
from logitproof.locations import models_home
from logitproof.model.profile import ModelSettings
from logitproof.model.subject import Subject
from logitproof.results.result import CheckResult


def profile_folder(profile: ModelSettings) -> Path:
    return models_home() / "data" / "models" / str(profile.name)


def fetch(subject: Subject) -> CheckResult:
    pin = subject.profile.hub if subject.profile else None
    if pin is None:
        raise InputError("fetch needs a model of conf/model/ with a hub pin")
    return CheckResult(
        headline=f"fetched {pin.repository}@{pin.revision}",
        summary=[f"{name}: {pin.licence}, SHA-256 {sha256}" for name, sha256 in pin.files.items()],
        metrics={"files": len(pin.files)},
        details={"files": [{"name": name, "sha256": sha, "licence": pin.licence} for name, sha in pin.files.items()]},
        outputs=[subject.model.path / name for name in pin.files],
    )
