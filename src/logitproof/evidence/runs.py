"""The path that every run takes: resolve the model, identify the inputs, run the check, write the folder."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from logitproof.checks.dispatch import run_check
from logitproof.checks.probes import prompt_file
from logitproof.checks.resolve import ForeignSubject, Subject, resolve
from logitproof.checks.result import Result
from logitproof.checks.settings import Settings
from logitproof.evidence.identity import identify_code, identify_environment, identify_files
from logitproof.evidence.jobs import Job, describe
from logitproof.evidence.manifest import MANIFEST_FILE, Manifest
from logitproof.formats.files import replacing, sha256_text, to_json, write_json
from logitproof.formats.prompts import read_prompts
from logitproof.locations import user_path
from logitproof.report.html import render_html
from logitproof.report.terminal import render

RESULT_FILE = "result.json"
HTML_FILE = "report.html"

Check = Callable[[Settings, Subject | ForeignSubject], Result]


def perform(settings: Settings, folder: Path, check: Check = run_check) -> Result:
    if hasattr(settings.check, "prompts"):
        # A bad prompt file should not wait for a download or for gigabytes of hashing.
        read_prompts(prompt_file(settings.check.prompts))
    subject = resolve(settings)
    job = describe(settings, subject)

    with ExitStack() as stack:
        html, inputs = getattr(settings.check, "html", None), [path for paths in job.inputs.values() for path in paths]
        copy = html and stack.enter_context(replacing(user_path(html), inputs))
        result = record(job, lambda: check(settings, subject), folder)
        if copy:
            shutil.copyfile(folder / HTML_FILE, copy)
    return result


def record(job: Job, run: Callable[[], Result], folder: Path) -> Result:
    """Fills `folder` with a self-contained result. The manifest comes last, so it marks a whole one."""
    started = datetime.now(UTC)
    inputs = {role: identify_files(paths) for role, paths in job.inputs.items()}
    code = identify_code()
    result = run()
    manifest = Manifest(
        name=job.name,
        started=started,
        finished=datetime.now(UTC),
        command=job.command,
        command_sha256=sha256_text(job.command),
        settings=job.settings,
        origin=job.origin,
        inputs=inputs,
        code=code,
        environment=identify_environment(),
        outputs=identify_files(result.outputs, with_tensors=True),
        artifacts=identify_files(_write_artifacts(job, result, folder)),
    )
    write_json(folder / MANIFEST_FILE, manifest.model_dump(mode="json"))
    return result


def _write_artifacts(job: Job, result: Result, folder: Path) -> list[Path]:
    texts = {RESULT_FILE: to_json(result.as_dict(), indent=2), "report.txt": render(result)}
    texts |= {f"{name}.json": to_json(value, indent=2) for name, value in result.attachments.items()}
    if "legs" in result.details:
        texts[HTML_FILE] = render_html(job.name, result)
    if result.comparisons:
        texts["comparisons.jsonl"] = "\n".join(to_json(each.as_dict()) for each in result.comparisons)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        (folder / name).write_text(text + "\n", encoding="utf-8")
    return [folder / name for name in texts]
