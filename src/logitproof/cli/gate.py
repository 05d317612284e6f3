"""The pipeline's last stage: fails unless every receipt that `dvc.yaml` promises holds a pass."""

import sys
from collections.abc import Sequence
from pathlib import Path

from logitproof.cli.outcome import FAILED, exit_code_of
from logitproof.formats.files import read_json_object, replacing, to_json
from logitproof.report.terminal import printable


def promised_receipts(folder: Path) -> list[Path]:
    """Asks DVC, because the folder may lack a receipt or keep one of a stage that is gone."""
    from dvc.repo import Repo

    with Repo() as repo:
        outputs = [Path(output.fs_path).resolve() for output in repo.index.outs]
    return sorted(path for path in outputs if path.is_relative_to(folder.resolve()))


def gate(receipts: Sequence[Path], out: Path) -> int:
    verdicts = {path.stem: read_json_object(path).get("verdict") if path.is_file() else "missing" for path in receipts}
    for name, verdict in verdicts.items():
        print(printable(f"{verdict!s:13}{name}"))
    passed = sum(verdict == "pass" for verdict in verdicts.values())
    print(f"gate: {passed} of {len(verdicts)} checks pass")
    if not verdicts or passed < len(verdicts):
        return FAILED
    with replacing(out) as scratch:
        scratch.write_text(to_json(verdicts, indent=2) + "\n", encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(exit_code_of(lambda: gate(promised_receipts(Path(sys.argv[1])), Path(sys.argv[2]))))
