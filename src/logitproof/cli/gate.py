"""The pipeline's last stage: fails unless the run behind every receipt that `dvc.yaml` promises is a pass."""

import sys
from collections.abc import Sequence
from pathlib import Path

from logitproof.cli.acceptance import log_report
from logitproof.cli.exit_codes import FAILED, exit_code_of
from logitproof.contract.report import CHECKS, contract_result
from logitproof.evidence.store import standings
from logitproof.formats.files import read_json_object, replacing
from logitproof.locations import workspace
from logitproof.report.printable import table


def promised_receipts(folder: Path) -> list[Path]:
    """Asks DVC, because the folder may lack a receipt or keep one of a stage that is gone."""
    from dvc.repo import Repo

    with Repo() as repo:
        outputs = [Path(output.fs_path).resolve() for output in repo.index.outs]
    return sorted(path for path in outputs if path.is_relative_to(folder.resolve()))


def gate(receipts: Sequence[Path], out: Path) -> int:
    """A receipt only points at a run; the verdict is read from the store. `out` exists only while all pass."""
    run_ids = [read_json_object(path).get("run_id") if path.is_file() else None for path in receipts]
    runs = standings(workspace(), run_ids)
    others = [(path.stem, run) for path, run in zip(receipts, runs, strict=True) if run.check not in CHECKS]
    contract = contract_result(runs)
    sections = [table([(run.verdict, name, run.run_id or "") for name, run in others]), table(contract.table)]
    report = "\n\n".join(filter(None, (*sections, contract.headline))) + "\n"
    print(report, end="")
    passed = contract.verdict == "pass" and all(run.verdict == "pass" for run in runs)
    if passed and out.is_file() and out.read_text(encoding="utf-8") == report:
        return 0
    out.unlink(missing_ok=True)
    log_report(runs)
    if not passed:
        return FAILED
    with replacing(out) as scratch:
        scratch.write_text(report, encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: gate(promised_receipts(Path(sys.argv[1])), Path(sys.argv[2]))))
