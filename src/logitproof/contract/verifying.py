"""Runs `verify` in this process, without recording a run."""

import json
import tempfile
from pathlib import Path

from logitproof.evidence.resolve import resolve
from logitproof.evidence.settings import settings_for
from logitproof.results.result import CheckResult

# It has about 50 tokens of a published vocabulary, and more than 96 of the generated ones.
_PROMPT = (
    "The lighthouse keeper climbed the 112 steps every evening, trimmed the wick, and wrote the weather in a book. "
    "In March, a storm broke the gallery's glass, so he kept the flame alive with his own coat until morning."
)


def verified(path: Path, source: Path | None, engine: str | Path, **options: object) -> CheckResult:
    settings = settings_for("verify", {"path": path, "source": source, "engine": engine, **options})
    return settings.check.run(resolve(settings))


def verified_on_general_path(path: Path, source: Path, max_tokens: int | None = None) -> CheckResult:
    """Holds llama.cpp to transformers. One prompt takes half the time of the built-in ones, and gets every feed too."""
    with tempfile.TemporaryDirectory() as folder:
        (prompts := Path(folder, "prompt.jsonl")).write_text(json.dumps({"text": _PROMPT}))
        return verified(path, source, "llamacpp", reference="transformers", prompts=prompts, max_tokens=max_tokens)
