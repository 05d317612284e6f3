"""The `inspect` command, which logs no run and so loads neither Hydra nor MLflow."""

from logitproof.checks.inspection import inspect
from logitproof.formats.files import to_json
from logitproof.locations import user_path
from logitproof.model.stores import ollama_model
from logitproof.report.inspection import render_inspection


def print_inspection(name: str, as_json: bool) -> int:
    inspection = inspect(path if (path := user_path(name)).exists() else ollama_model(name) or path)
    print(to_json(inspection.as_dict()) if as_json else render_inspection(inspection))
    return 0
