"""The `inspect` command, which logs no run and so loads neither Hydra nor MLflow."""

from pathlib import Path

from logitproof.checks.inspection import inspect
from logitproof.formats.files import to_json
from logitproof.report.inspection import render_inspection


def print_inspection(name: str, as_json: bool) -> int:
    inspection = inspect(Path(name).expanduser())
    print(to_json(inspection.as_dict()) if as_json else render_inspection(inspection))
    return 0
