"""Runs `verify` in this process, without recording a run."""

import json
import tempfile
from pathlib import Path

from logitproof.evidence.resolve import resolve
from logitproof.evidence.settings import settings_for
from logitproof.results.result import CheckResult
from logitproof.verify.checks import VerifyCheck

# These are more than any generated window, and none is a special token of a generated vocabulary.
_TOKEN_IDS = [5 + 37 * position % 490 for position in range(48)]


def verified(path: Path, source: Path | None, engine: str | Path, **options: object) -> CheckResult:
    settings = settings_for("verify", {"path": path, "source": source, "engine": engine, **options})
    assert isinstance(settings.check, VerifyCheck)
    return settings.check.run(resolve(settings))


def verified_on_general_path(path: Path, source: Path, text: str | None = None) -> CheckResult:
    """Holds llama.cpp to transformers. One prompt takes half the time of the built-in ones, and gets every feed too."""
    with tempfile.TemporaryDirectory() as folder:
        (prompts := Path(folder, "prompt.jsonl")).write_text(
            json.dumps({"text": text} if text else {"token_ids": _TOKEN_IDS}), encoding="utf-8"
        )
        return verified(path, source, "llamacpp", reference="transformers", prompts=prompts)
