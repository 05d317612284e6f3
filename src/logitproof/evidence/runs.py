"""The path that every run takes: resolve the model, identify the inputs, run the check, write the folder."""

from collections import Counter
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from logitproof.checks.dispatch import run_check
from logitproof.checks.probes import prompt_file
from logitproof.checks.resolve import Subject, resolve
from logitproof.checks.result import Result
from logitproof.checks.settings import Settings
from logitproof.evidence.identity import identify_code, identify_environment, identify_files
from logitproof.evidence.manifest import MANIFEST_FILE, Manifest, effective_settings
from logitproof.formats.files import to_json
from logitproof.formats.prompts import read_prompts
from logitproof.report.terminal import render

RESULT_FILE = "result.json"


def perform(settings: Settings, folder: Path) -> Result:
    """Fills `folder` with a self-contained result. The manifest comes last, so it marks a whole one."""
    started = datetime.now(UTC)
    inputs: dict[Any, Any] = {}
    if hasattr(settings.check, "prompts"):
        prompts = prompt_file(settings.check.prompts)
        # A bad prompt file should not wait for a download or for gigabytes of hashing.
        read_prompts(prompts)
        inputs["prompts"] = identify_files([prompts])
    subject = resolve(settings)
    for role, model in (("model", subject.model), ("source", subject.source)):
        if model:
            inputs[role] = identify_files(model.files)
    code = identify_code()

    result = run_check(settings, subject)

    effective = effective_settings(settings, subject.name, _type_name(settings, subject))
    manifest = Manifest(
        name=" ".join(
            effective[key] for key in ("check.name", "model.name", "model.type", "backend.name") if key in effective
        ),
        started=started,
        finished=datetime.now(UTC),
        settings=effective,
        origin=subject.origin,
        inputs=inputs,
        code=code,
        environment=identify_environment(),
        outputs=identify_files(result.outputs),
        artifacts=identify_files(_write_artifacts(result, folder)),
    )
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    return result


def _type_name(settings: Settings, subject: Subject) -> str:
    """The type that was asked for, or else the one that holds most of the model's bytes."""
    if settings.check.name == "convert" or (subject.profile and subject.model.gguf):
        return settings.model.type.lower()
    sizes: Counter[str] = Counter()
    for weight in subject.model.stored_weights().values():
        sizes[weight.stored.type] += weight.stored.nbytes
    return sizes.most_common(1)[0][0].lower()


def _write_artifacts(result: Result, folder: Path) -> list[Path]:
    texts = {RESULT_FILE: to_json(result.as_dict(), indent=2), "report.txt": render(result)}
    if result.comparisons:
        texts["comparisons.jsonl"] = "\n".join(to_json(asdict(each)) for each in result.comparisons)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text + "\n", encoding="utf-8")
    return [folder / name for name in texts]
