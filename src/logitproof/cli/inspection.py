"""The `inspect` command, which logs no run and so loads neither Hydra nor MLflow."""

import sys
from pathlib import Path

from logitproof.errors import InputError
from logitproof.formats.files import to_json
from logitproof.locations import user_path
from logitproof.model.hub import download_model
from logitproof.model.hub_names import hub_name_of
from logitproof.model.stores import ollama_model
from logitproof.model.vocabulary import read_vocabulary
from logitproof.publish.inspection import inspect
from logitproof.report.inspection import render_inspection
from logitproof.report.printable import printable


def print_inspection(name: str, only_template: bool, as_json: bool) -> int:
    inspection = inspect(_located(name))
    if only_template and not as_json:
        if not (template := read_vocabulary(inspection.file).chat_template):
            raise InputError(f"{name} has no chat template")
        # A file gets the exact text, and a terminal gets no control code but line ends.
        print("\n".join(map(printable, template.split("\n"))) + "\n" if sys.stdout.isatty() else template, end="")
    else:
        print(to_json(inspection.as_dict()) if as_json else render_inspection(inspection))
    return 0


def _located(name: str) -> Path:
    if (path := user_path(name)).exists():
        return path
    if blob := ollama_model(name):
        return blob
    return download_model(hub_name, gguf_only=True)[0] if (hub_name := hub_name_of(name)) else path
