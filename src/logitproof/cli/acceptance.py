"""The `accept` command."""

import sys
from collections.abc import Sequence
from functools import partial

from logitproof.cli.composition import compose_contract_check
from logitproof.cli.exit_codes import exit_code_of
from logitproof.cli.outcome import Outcome, log_job, run_logged, show
from logitproof.contract.report import CHECKS, contract_result
from logitproof.evidence.jobs import Job
from logitproof.evidence.store import Standing, Store
from logitproof.locations import workspace


def run_contract(replay: bool, as_json: bool) -> int:
    run_ids = []

    def run(check: str) -> int:
        outcome = run_logged(compose_contract_check(check).model_copy(update={"replay": replay}))
        print(outcome.result.headline, file=sys.stderr)
        run_ids.append(outcome.run_id)
        return 0

    for check in CHECKS:
        # A check that cannot run says why and leaves no run, which the report counts as missing.
        exit_code_of(partial(run, check))
    return show(log_report(Store(workspace()).standings(run_ids)), as_json)


def log_report(runs: Sequence[Standing]) -> Outcome:
    verdicts = {run.run_id: run.verdict for run in runs if run.run_id and run.check in CHECKS}
    job = Job(
        "accept", "logitproof accept", {"check.name": "accept"}, decisive=verdicts, derived_from=(*sorted(verdicts),)
    )
    return log_job(job, partial(contract_result, runs))
