"""The synthetic bundle: the model's checkpoint, its GGUF and its trace, with a list of every tensor in them.

python -m logitproof.contract.bundle FOLDER
"""

import sys
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from logitproof.contract.fixtures import SYNTHETIC, converted, full_prompt
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.evidence.identity import FileIdentity, identify_files
from logitproof.formats.conf import read_conf
from logitproof.formats.files import read_json_object, write_json
from logitproof.formats.traces import write_trace
from logitproof.formats.validation import Closed, validated
from logitproof.model.model import open_model
from logitproof.model.profile import ModelSettings
from logitproof.model.synthetic import generate

BUNDLE_FILE = "bundle.json"


class Bundle(Closed):
    format_version: Literal[1] = 1
    files: Annotated[list[FileIdentity], Field(min_length=1)]


def write_bundle(folder: Path) -> None:
    recipe = validated(ModelSettings, read_conf("model", SYNTHETIC), f"model {SYNTHETIC}").generated
    assert recipe
    generate(recipe, folder)
    source = open_model(folder)
    file = converted(source, folder / "model.gguf")
    token_ids, trace = full_prompt(source), folder / "trace.safetensors"
    write_trace(trace, token_ids, NumpyBackend(source).trace(token_ids))
    bundle = Bundle(files=identify_files([*source.files, *file.files, trace], with_tensors=True))
    write_json(folder / BUNDLE_FILE, bundle.model_dump())


def read_bundle(folder: Path) -> Bundle:
    return validated(Bundle, read_json_object(folder / BUNDLE_FILE), BUNDLE_FILE)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-") or any(Path(sys.argv[1]).glob("*")):
        print("usage: python -m logitproof.contract.bundle FOLDER, where FOLDER is new or empty", file=sys.stderr)
        sys.exit(2)
    write_bundle(Path(sys.argv[1]))
