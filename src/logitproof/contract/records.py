"""What a run leaves on disk, reloaded and held against the files that it describes."""

import hashlib
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import safetensors.numpy

from logitproof.contract.bundle import BUNDLE_FILE, read_bundle, write_bundle
from logitproof.contract.claims import Claims
from logitproof.errors import InputError
from logitproof.evidence.identity import FileIdentity, identify_code
from logitproof.evidence.manifest import MANIFEST_FILE, Manifest, read_manifest
from logitproof.evidence.runs import perform
from logitproof.evidence.settings import settings_for
from logitproof.formats.files import read_json_object, sha256_file, sha256_text, write_json
from logitproof.formats.stored import Array
from logitproof.model.hub import MODEL_CARD
from logitproof.model.subject import Subject

_PLACEHOLDERS: tuple[tuple[str, Any], ...] = (
    *(("sha256", "0" * 64), ("sha256", "deadbeef" * 8), ("sha256", "TODO"), ("name", ""), ("type", "unknown")),
    *(("shape", []), ("strides", []), ("layout", "TBD"), ("endianness", None)),
)
_ABSOLUTE_PATH = re.compile(r"""(^|[\s"'=])(/|~/|[A-Za-z]:\\)""", re.MULTILINE)
_HUB_CACHE = re.compile(r"(\.cache|blobs|snapshots)[/\\]|models--|\.(json|safetensors|md)\.(lock|metadata|incomplete)")


def artifact_schema_complete(claims: Claims, subject: Subject, scratch: Path) -> None:
    folder = scratch / "bundle"
    write_bundle(folder)
    bundle = read_bundle(folder)
    listed = {file.name for file in bundle.files} | {BUNDLE_FILE}
    claims.require(listed == {path.name for path in folder.iterdir()}, "the bundle lists every file in it")
    for file in bundle.files:
        _require_described(claims, file, folder)
    trace = _run(subject, scratch / "run", "trace", scratch / "kept.safetensors")
    claims.require(trace.outputs, "a trace run lists its output")
    for file in trace.outputs:
        _require_described(claims, file, scratch)

    original = (folder / BUNDLE_FILE).read_text(encoding="utf-8")
    for field, placeholder in _PLACEHOLDERS:
        forged = json.loads(original)
        forged["files"][-1]["tensors"][0][field] = placeholder
        write_json(folder / BUNDLE_FILE, forged)
        claims.refused(partial(read_bundle, folder), f"{placeholder!r} is refused as a tensor's {field}")
    forged = read_json_object(scratch / "run" / MANIFEST_FILE)
    forged["code"]["sha256"] = "f" * 64
    write_json(scratch / "run" / MANIFEST_FILE, forged)
    claims.refused(partial(read_manifest, scratch / "run"), "a placeholder is refused as a manifest's code hash")


def _require_described(claims: Claims, file: FileIdentity, folder: Path) -> None:
    """Claims that a file is as its record says, reading it with the format's own library."""
    path = folder / file.name
    claims.require(file.sha256 == sha256_file(path), f"{file.name} has its listed hash")
    arrays: dict[str, Array] = {}
    if path.suffix == ".gguf":
        arrays = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
    elif path.suffix == ".safetensors":
        arrays = safetensors.numpy.load_file(path)
    records = {record.name: record.model_dump() for record in file.tensors or []}
    claims.require(records.keys() == arrays.keys(), f"all {len(arrays)} tensors of {file.name} are listed")
    for name, values in arrays.items():
        found = {
            "name": name,
            "type": {"float32": "F32", "int64": "I64"}[values.dtype.name],
            "shape": list(values.shape),
            "strides": list(values.strides),
            "layout": "row-major" if values.flags.c_contiguous else "other",
            "endianness": "little" if values.dtype.str.startswith("<") else "big",
            "sha256": hashlib.sha256(values.tobytes()).hexdigest(),
        }
        claims.require(records.get(name) == found, f"{name} of {file.name} is as listed")


def provenance_complete(claims: Claims, subject: Subject, scratch: Path) -> None:
    pin = subject.profile.hub if subject.profile else None
    if pin is None:
        raise InputError("this check needs a model of conf/model/ with a hub pin")
    out = scratch / "model.gguf"
    manifest = _run(subject, scratch / "run", "convert", out)
    origin = manifest.origin
    claims.require(
        origin and (origin.repository, origin.revision) == (pin.repository, pin.revision), "source and revision"
    )
    card = subject.model.path / MODEL_CARD
    stated = card.is_file() and f"license: {pin.licence.lower()}\n" in card.read_text(encoding="utf-8")
    claims.require(stated and origin and origin.licence == pin.licence, "the licence is the one the model card states")
    claims.require(stated and origin and origin.licence_sha256 == sha256_file(card), "the model card, by hash")
    hashes = {file.name: file.sha256 for file in manifest.inputs["model"]}
    for name in sorted({*pin.files, "tokenizer.json", "tokenizer_config.json"} - {MODEL_CARD}):
        claims.require(name in hashes and hashes[name] == pin.files.get(name), f"{name}, by its pinned hash")
    claims.require(hashes.keys() <= pin.files.keys(), "no input that is not pinned")

    words = {"check=convert", f"model={subject.name}", "check.out=model.gguf"}
    claims.require(
        words <= set(manifest.command.split()) and "model.type=" in manifest.command, "the converter command"
    )
    claims.require(manifest.command_sha256 == sha256_text(manifest.command), "the command, by hash")
    claims.require([file.sha256 for file in manifest.outputs] == [sha256_file(out)], "the GGUF, by hash")
    claims.require(manifest.code == identify_code("publish"), "the code, by hash")
    facts = json.dumps(manifest.environment.model_dump(exclude={"sha256"}), sort_keys=True)
    claims.require(manifest.environment.sha256 == sha256_text(facts), "the environment, by hash")
    claims.require({"gguf", "numpy", "tokenizers"} <= manifest.environment.packages.keys(), "the converter's libraries")
    for path in sorted((scratch / "run").iterdir()):
        text = path.read_text(encoding="utf-8")
        claims.require(not _ABSOLUTE_PATH.search(text), f"{path.name} holds no absolute path")
        claims.require(not _HUB_CACHE.search(text), f"{path.name} names no file of the hub's cache")
    claims.result.attachments["conversion_manifest"] = manifest.model_dump(mode="json")


def _run(subject: Subject, folder: Path, check: str, out: Path) -> Manifest:
    """Makes an ordinary run of the subject, by the path that every run takes."""
    settings = settings_for(check, {"path": subject.name, "engine": "numpy", "out": out})
    perform(settings.model_copy(update={"model": subject.profile}), folder)
    return read_manifest(folder)
