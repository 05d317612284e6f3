"""A result's folder: written whole, and read only if every file is as its manifest says."""

from pathlib import Path

import safetensors.numpy

from logitproof.check import HTML_FILE, JUNIT_FILE, MARKDOWN_FILE, RELEASE_FILE
from logitproof.errors import InputError
from logitproof.evidence.manifest import MANIFEST_FILE, Manifest, read_manifest
from logitproof.formats.files import read_json_object, sha256_file, to_json
from logitproof.report.html import render_html
from logitproof.report.junit import render_junit
from logitproof.report.markdown import render_markdown
from logitproof.report.terminal import render
from logitproof.results.result import CheckResult

RESULT_FILE = "result.json"


def write_artifacts(title: str, result: CheckResult, folder: Path) -> list[Path]:
    texts = {RESULT_FILE: to_json(result.as_dict() | {"table": result.table}, indent=2), "report.txt": render(result)}
    texts |= {f"{name}.json": to_json(value, indent=2) for name, value in result.attachments.items()}
    images = {}
    if drawn := result.details.keys() & {"components", "models", "doses", "source_perplexity", "predicted_kl"}:
        from logitproof.report.plots import pictures

        images = pictures(result)
    if "release" in result.details:
        texts[RELEASE_FILE] = render_markdown(result)
    if "source_perplexity" in result.details:
        texts[MARKDOWN_FILE] = render_markdown(result)
    if {"engine", "models"} <= result.details.keys():
        texts[JUNIT_FILE] = render_junit(result)
    if drawn or "legs" in result.details:
        texts[HTML_FILE] = render_html(title, result, images)
    if result.comparisons:
        texts["comparisons.jsonl"] = "\n".join(to_json(each.as_dict()) for each in result.comparisons)
    contents = {name: f"{text}\n".encode() for name, text in texts.items()} | images
    contents |= {f"{name}.safetensors": safetensors.numpy.save(arrays) for name, arrays in result.arrays.items()}
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    return [folder / name for name in contents]


def read_folder(folder: Path, label: object = None) -> tuple[Manifest, CheckResult]:
    if not (folder / MANIFEST_FILE).is_file():
        raise InputError(f"{label or folder}: not a whole result: it has no {MANIFEST_FILE}")
    manifest = read_manifest(folder)
    listed = {artifact.name: artifact.sha256 for artifact in manifest.artifacts}
    present = {path.name: path for path in folder.iterdir() if path.is_file()}
    for name in dict.fromkeys([RESULT_FILE, *listed]):
        if name not in present or sha256_file(present[name]) != listed.get(name):
            raise InputError(f"{label or folder}: {name!r} is missing or was altered since the run")
    return manifest, CheckResult.from_dict(read_json_object(folder / RESULT_FILE))
