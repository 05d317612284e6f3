"""The `verify` command on a whole release."""

import sys
from dataclasses import replace

from logitproof.cli.mlflow_process import mlflow_process
from logitproof.cli.outcome import Outcome, log_job, run_logged
from logitproof.errors import InputError, message_of
from logitproof.evidence.release import Release
from logitproof.evidence.settings import Settings
from logitproof.model.releases import ReleaseFile
from logitproof.report.printable import printable
from logitproof.results.result import CheckResult


def run_release(release: Release) -> Outcome:
    """Logs or replays a run for each model, and one that sums them up."""
    outcomes: dict[str, Outcome] = {}

    def run_one(file: ReleaseFile, settings: Settings) -> tuple[CheckResult, str | None]:
        place = f"file {release.files.index(file) + 1} of {len(release.files)}"
        print(f"Checking {printable(file.name)} ({place})", file=sys.stderr)
        outcome = outcomes[file.name] = run_logged(settings)
        return outcome.result, outcome.run_id

    with mlflow_process():
        job, result = release.verify(run_one)
        whole = log_job(job, lambda: result, release.settings.replay)
    for row in whole.result.details["files"]:
        row["replayed"] = row["name"] in outcomes and outcomes[row["name"]].replayed
    withdrawn = {run["run_id"]: run for each in outcomes.values() for run in each.withdrawn_inputs}
    try:
        release.write_copies(result)
    except (InputError, OSError) as error:
        whole = replace(whole, error=message_of(error))
    return replace(whole, withdrawn_inputs=list(withdrawn.values()))
