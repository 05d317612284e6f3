"""The `inspect` command, which logs no run and so loads neither Hydra nor MLflow."""

from pathlib import Path

from logitproof.formats.files import to_json
from logitproof.locations import user_path
from logitproof.model.hub import download_model
from logitproof.model.hub_names import hub_name_of
from logitproof.model.stores import ollama_model
from logitproof.publish.inspection import inspect
from logitproof.report.inspection import render_inspection


def print_inspection(name: str, as_json: bool) -> int:
    inspection = inspect(_located(name))
    print(to_json(inspection.as_dict()) if as_json else render_inspection(inspection))
    return 0


def _located(name: str) -> Path:
    if (path := user_path(name)).exists():
        return path
    if blob := ollama_model(name):
        return blob
    return download_model(hub_name, gguf_only=True)[0] if (hub_name := hub_name_of(name)) else path
