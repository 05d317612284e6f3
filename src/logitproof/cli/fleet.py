"""The `fleet` command."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from logitproof.ablation.checks import AblateCheck
from logitproof.ablation.fleet import compare_members, distinct_models
from logitproof.cli.outcome import log_job, run_logged, show
from logitproof.engines.streamed.device import Device
from logitproof.errors import InputError, LogitproofError
from logitproof.evidence.jobs import Job
from logitproof.evidence.settings import settings_for
from logitproof.evidence.store import Store
from logitproof.locations import user_path, workspace
from logitproof.model.stores import find_models, known_stores
from logitproof.report.printable import printable


def run_fleet(folders: Sequence[str], stores: bool, options: Mapping[str, Any], replay: bool, as_json: bool) -> int:
    # What would make every sweep fail is bad input, not a reason to skip each model.
    settings = settings_for("ablate", {"path": "", **options}, replay)
    assert isinstance(settings.check, AblateCheck)
    Device(settings.check.device, tf32=settings.check.tf32)
    settings.check.require_inputs()
    roots = [user_path(folder) for folder in folders]
    if absent := [root for root in roots if not root.exists()]:
        raise InputError(f"{absent[0]}: no such file or folder")
    members = distinct_models(find_models([*roots, *(known_stores() if stores else ())]))
    if not members:
        raise InputError("no GGUF file was found; name a folder that holds some")
    assert Store(workspace()).client
    runnable = [member for member in members if not member.reason]
    for number, member in enumerate(runnable, 1):
        print(f"Sweeping {printable(member.name)} ({number} of {len(runnable)})", file=sys.stderr)
        model = settings.model.model_copy(update={"path": str(member.path.absolute()), "label": member.name})
        try:
            outcome = run_logged(settings.model_copy(update={"model": model}))
        except (LogitproofError, OSError, MemoryError) as error:
            member.reason = f"failed: {error or 'out of memory'}"
        else:
            member.run_id, member.result = outcome.run_id, outcome.result
    job = Job(
        name="fleet",
        command="logitproof fleet",
        settings={"check.name": "fleet", "check.components": settings.check.components},
        decisive={"members": [(each.name, each.aliases, each.reason, each.run_id) for each in members]},
        derived_from=tuple(member.run_id for member in members if member.run_id),
    )
    return show(log_job(job, partial(compare_members, members), replay), as_json)
