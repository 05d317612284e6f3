"""Returns a stored run instead of computing it again, if it is finished, valid and unaltered."""

import sys
from pathlib import Path
from typing import Any

from logitproof.errors import InputError
from logitproof.evidence.runs import Identity
from logitproof.evidence.store import Store, state_of
from logitproof.formats.files import replacing, sha256_file
from logitproof.formats.hashes import content_hash
from logitproof.report.printable import printable
from logitproof.results.result import CheckResult


class Replayer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.run: Any = None
        """This is the run that was replayed, if any."""

    def __call__(self, identity: Identity, outputs: list[Path], folder: Path, page: bool) -> CheckResult | None:
        for run in self._candidates(identity.key) if identity.key else ():
            # The key leaves out the report's code, but a page that is asked for must be the one that it would draw.
            if page and run.data.tags.get("report_sha256") != identity.code.report_sha256:
                continue
            try:
                manifest, result = self._store.fetch(run, folder)
                wanted = zip(outputs, manifest.outputs, strict=False)
                if all(self._restored(run, number, path, file.sha256) for number, (path, file) in enumerate(wanted)):
                    self.run = run
                    return result
            except InputError as error:
                print(f"warning: not replayed: {printable(str(error))}", file=sys.stderr)
            for path in folder.iterdir():
                path.unlink()
        return None

    def _candidates(self, key: str) -> list[Any]:
        """Lists the valid runs with this key. A withdrawal also bars earlier ones, but for its replacement."""
        runs = list(self._store.search({"key": key}))
        withdrawn = [run.data.tags for run in runs if state_of(run) == "invalidated"]
        barred_until = max((int(tags.get("invalidated.time_ms", 0)) for tags in withdrawn), default=0)
        replacements = {tags.get("invalidated.replacement") for tags in withdrawn}
        return [
            run
            for run in runs
            if state_of(run) == "valid" and (run.info.start_time >= barred_until or run.info.run_id in replacements)
        ]

    def _restored(self, run: Any, number: int, path: Path, sha256: str) -> bool:
        if path.is_file() and content_hash(path) == sha256:
            return True
        try:
            with replacing(path) as scratch:
                if not self._store.fetch_output(run, number, scratch):
                    raise LookupError
                if sha256_file(scratch) != sha256:
                    raise InputError(f"run {run.info.run_id}: its output was altered since the run")
        except LookupError:
            return False
        return True
