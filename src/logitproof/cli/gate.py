"""The pipeline's last stage: fails unless the run behind every receipt that `dvc.yaml` promises is a pass."""

import sys
from collections.abc import Sequence
from pathlib import Path

from logitproof.cli.acceptance import log_report
from logitproof.cli.exit_codes import FAILED
from logitproof.contract.report import CHECKS
from logitproof.evidence.store import Store
from logitproof.formats.files import read_json_object, replacing, require_replaceable
from logitproof.locations import workspace
from logitproof.report.printable import table


def promised_receipts(folder: Path) -> list[Path]:
    """Asks DVC which receipts the pipeline makes, because the folder may lack one or keep one of an old stage."""
    from dvc.repo import Repo

    with Repo() as repo:
        outputs = [Path(output.fs_path).resolve() for output in repo.index.outs]
    return sorted(path for path in outputs if path.is_relative_to(folder.resolve()))


def run_id_in(receipt: Path) -> str | None:
    return read_json_object(receipt).get("run_id") if receipt.is_file() else None


def gate(receipts: Sequence[Path], out: Path) -> int:
    """Reads the verdict of each receipt's run from the store. It writes `out` if all pass, and otherwise deletes it."""
    require_replaceable(out, receipts)
    runs = Store(workspace()).standings([run_id_in(path) for path in receipts])
    others = [(path.stem, run) for path, run in zip(receipts, runs, strict=True) if run.check not in CHECKS]
    sections = [table([(run.verdict, name, run.run_id or "") for name, run in others])]
    passed = all(run.verdict in ("pass", "done") for run in runs)
    # A user's project has no stage of the contract.
    if any(path.stem in CHECKS for path in receipts):
        contract = log_report(runs).result
        sections += [table(contract.table), contract.headline]
        passed &= contract.verdict == "pass"
    report = "\n\n".join(filter(None, sections)) + "\n"
    print(report, end="")
    if any(run.verdict in ("outdated", "missing", "altered") for run in runs):
        print("`dvc repro --force` makes the outdated, missing and altered runs again.", file=sys.stderr)
    if not passed:
        out.unlink(missing_ok=True)
        return FAILED
    if not (out.is_file() and out.read_text(encoding="utf-8") == report):
        with replacing(out) as scratch:
            scratch.write_text(report, encoding="utf-8")
    return 0
