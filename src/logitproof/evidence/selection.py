"""Picks runs by what they were made from."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from logitproof.errors import InputError
from logitproof.evidence.identity import content_of, identify_files
from logitproof.evidence.jobs import PROPERTIES
from logitproof.evidence.resolve import local_files
from logitproof.evidence.store import Store
from logitproof.families import FAMILIES

_LEAST_DIGITS = 6


@dataclass(frozen=True)
class Selection:
    """A run must meet all that is given."""

    code: str | None = None
    model: str | None = None
    family: str | None = None
    check: str | None = None
    properties: tuple[str, ...] = ()

    def runs(self, store: Store, page: int | None = None) -> Iterator[Any]:
        if unknown := set(self.properties) - set(PROPERTIES):
            raise InputError(f"unknown property {min(unknown)!r}; choose among {', '.join(PROPERTIES)}")
        if self.code is not None and len(self.code) < _LEAST_DIGITS:
            raise InputError(f"give at least {_LEAST_DIGITS} digits of a code hash or git commit")
        family = next((each.architecture for each in FAMILIES if each.model_type == self.family), self.family)
        content = None
        with suppress(InputError):
            content = content_of(identify_files(local_files(self.model))) if self.model else None
        for run in store.search({f"has.{name}": "true" for name in self.properties}, page):
            tags = run.data.tags
            hashes = [tags.get(f"{role}_sha256") for role in ("model", "source")]
            named = self.model in (None, run.data.params.get("model.name"), tags.get("repository"))
            versions = tags.get("code_sha256"), tags.get("mlflow.source.git.commit")
            if (
                (named or _starts(hashes, content) or _starts(hashes, self.model))
                and (self.code is None or _starts(versions, self.code))
                and family in (None, tags.get("family"))
                and self.check in (None, tags.get("check"))
            ):
                yield run


def _starts(hashes: Any, digits: str | None) -> bool:
    return bool(
        digits and len(digits) >= _LEAST_DIGITS and any((each or "").startswith(digits.lower()) for each in hashes)
    )
