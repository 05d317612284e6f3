"""Writes each pair as `NAME/` and `NAME.gguf`.

python -m logitproof.contract.pairs FOLDER
"""

import sys
import tempfile
from pathlib import Path

from logitproof.contract.pairs.converter import convert_all, source_package
from logitproof.errors import LogitproofError


def write_pairs(folder: Path) -> None:
    """Writes every pair into the folder, which appears whole or not at all."""
    package = source_package()
    from logitproof.contract.pairs.sources import CONFIGS, write_source

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".logitproof-") as scratch:
        made = Path(scratch) / "pairs"
        convert_all(package, [write_source(made / name, config) for name, config in CONFIGS.items()])
        made.replace(folder)


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-") or any(Path(sys.argv[1]).glob("*")):
        print("usage: python -m logitproof.contract.pairs FOLDER, where FOLDER is new or empty", file=sys.stderr)
        sys.exit(2)
    try:
        write_pairs(Path(sys.argv[1]).resolve())
    except (LogitproofError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
