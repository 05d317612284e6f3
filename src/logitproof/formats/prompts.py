"""Prompt files: `.txt` with one raw prompt a line, or `.jsonl`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from logitproof.errors import InputError
from logitproof.formats.validation import first_problem

MAX_FILE_BYTES = 2**24
MAX_PROMPTS = 10_000


class Message(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    role: str
    content: str


class _Record(BaseModel):
    # Other keys, such as a data set's labels, are the user's own.
    model_config = ConfigDict(strict=True)

    name: Any = None
    text: Annotated[str, Field(min_length=1)] | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    token_ids: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(kind is not None for kind in (self.text, self.messages, self.token_ids)) != 1:
            raise ValueError("needs exactly one of text, messages and token_ids")
        return self


@dataclass(frozen=True)
class Prompt:
    name: str
    raw: str
    """The line of the file, without its ending."""
    text: str | None = None
    messages: list[Message] | None = None
    token_ids: list[int] | None = None


def read_prompts(path: Path) -> list[Prompt]:
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".jsonl"):
        raise InputError(f"{path}: a prompt file ends in .txt or .jsonl")
    lines = _lines(path)
    if not lines:
        raise InputError(f"{path}: the prompt file is empty")
    if len(lines) > MAX_PROMPTS:
        raise InputError(f"{path}: {len(lines)} prompts is over the limit of {MAX_PROMPTS}")
    if suffix == ".txt":
        return [Prompt(f"line {number}", line, text=line) for number, line in lines]
    return [_parse(path, number, line) for number, line in lines]


def _lines(path: Path) -> list[tuple[int, str]]:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path}: a prompt file holds at most {MAX_FILE_BYTES >> 20} MiB")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 at byte {error.start}; save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{path}: holds NUL bytes, as UTF-16 does; save it as UTF-8")
    # Not splitlines(), which also breaks at characters that may stand inside a prompt.
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _parse(path: Path, number: int, line: str) -> Prompt:
    try:
        record = _Record.model_validate_json(line)
    except ValidationError as error:
        hint = "; write one JSON object a line, not an array" if line.lstrip().startswith("[") else ""
        raise InputError(f"{path}, line {number}: {first_problem(error)}{hint}") from error
    name = f"line {number}" if record.name is None else f"{record.name} (line {number})"
    return Prompt(name, line, record.text, record.messages, record.token_ids)
