"""The contract's verdict, derived from the logged runs of its checks."""

from collections.abc import Iterable
from typing import get_args

from logitproof.contract.checks import ContractName
from logitproof.evidence.store import Standing
from logitproof.results.result import CheckResult

CHECKS: tuple[str, ...] = get_args(ContractName)


def contract_result(runs: Iterable[Standing]) -> CheckResult:
    found = {run.check: run for run in runs}
    rows = {check: found.get(check, Standing(None, "missing")) for check in CHECKS}
    passed = sum(run.verdict == "pass" for run in rows.values())
    return CheckResult(
        headline=f"contract: {passed} of {len(CHECKS)} checks pass",
        verdict="pass" if passed == len(CHECKS) else "fail",
        table=[(run.verdict, check, run.run_id or "") for check, run in rows.items()],
        metrics={"passed": passed},
        details={
            "checks": [
                {
                    "id": check,
                    "verdict": run.verdict if run.verdict in ("pass", "fail", "inconclusive") else "fail",
                    "standing": run.verdict,
                    "run_id": run.run_id,
                }
                for check, run in rows.items()
            ]
        },
    )
