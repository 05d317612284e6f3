"""The `accept` command."""

import sys
from collections.abc import Iterable
from functools import partial

from logitproof.checks.result import Result
from logitproof.cli.composition import compose_contract_check
from logitproof.cli.exit_codes import exit_code_of
from logitproof.cli.outcome import logged, run_logged, show
from logitproof.contract.report import CHECKS, contract_result
from logitproof.evidence.jobs import Job
from logitproof.evidence.runs import record
from logitproof.evidence.store import Standing, standings
from logitproof.locations import workspace


def run_contract(as_json: bool) -> int:
    run_ids = []

    def run(check: str) -> int:
        result, run_id = run_logged(compose_contract_check(check))
        print(result.headline, file=sys.stderr)
        run_ids.append(run_id)
        return 0

    for check in CHECKS:
        # A check that cannot run says why and leaves no run, which the report counts as missing.
        exit_code_of(partial(run, check))
    return show(*log_report(standings(workspace(), run_ids)), as_json)


def log_report(runs: Iterable[Standing]) -> tuple[Result, str]:
    job = Job("accept", "logitproof accept", {"check.name": "accept"})
    return logged(partial(record, job, partial(contract_result, runs)))
