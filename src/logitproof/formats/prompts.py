"""Prompt files: `.txt` with one raw prompt a line, or JSON records, one a line or in an array."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from logitproof.errors import InputError
from logitproof.formats.files import read_text
from logitproof.formats.validation import Closed, validated

MAX_FILE_BYTES = 2**24
MAX_PROMPTS = 10_000
MAX_CHARACTERS = 2**20
"""Of one prompt, so that no time goes into tokenizing what no context could hold."""
HOW_TO_SPLIT = "split it into shorter prompts, one on each line"
_KINDS = ("text", "messages", "token_ids")
_CHAT_KEYS = ("tools", "chat_template_kwargs")


class _TextPart(Closed):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    # Templates give a meaning to keys of their own, so an unknown key is judged once the template is known.
    model_config = ConfigDict(strict=True, extra="allow")

    role: str
    content: str | list[_TextPart] | None = None
    tool_calls: list[dict[str, Any]] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _only_text(cls, content: object) -> object:
        for part in content if isinstance(content, list) else ():
            if not isinstance(part, dict) or part.get("type") != "text":
                raise ValueError('only text can be run, so each part must be {"type": "text", "text": "..."}')
            _TextPart.model_validate(part)
        return content

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and not self.tool_calls:
            raise ValueError("a message needs content or tool_calls")
        return self

    def as_given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


_TokenId = Annotated[int, Field(ge=0)]


class _Record(Closed):
    model_config = ConfigDict(strict=True)

    name: Any = None
    text: Annotated[str, Field(min_length=1)] | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    token_ids: Annotated[list[_TokenId], Field(min_length=1)] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    answer: Any = None
    wrong_answer: Any = None
    counterfactual: Any = None

    @field_validator("answer", "wrong_answer")
    @classmethod
    def _names_a_token(cls, answer: object) -> object:
        if answer is None or (type(answer) is str and answer) or (type(answer) is int and answer >= 0):
            return answer
        raise ValueError("give one token, as its text or as its id")

    @model_validator(mode="after")
    def _has_both_answers(self) -> Self:
        if (self.answer is None) != (self.wrong_answer is None):
            raise ValueError("answer and wrong_answer go together, because the difference of their logits is measured")
        return self

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(given := [kind for kind in _KINDS if getattr(self, kind) is not None]) != 1:
            found = ", ".join(map(repr, given)) or "none"
            raise ValueError(f"needs exactly one of the keys text, messages and token_ids, but has {found}")
        for key in _CHAT_KEYS:
            if getattr(self, key) and not self.messages:
                raise ValueError(f"{key} goes to the chat template, so it needs messages instead of {given[0]}")
        if taken := {"messages", "tools"} & set(self.chat_template_kwargs or ()):
            raise ValueError(f"{min(taken)} belongs beside chat_template_kwargs, not inside it")
        return self


@dataclass(frozen=True)
class Prompt:
    name: str
    raw: str
    """The line of the file without its ending, or an array's item as one line."""
    text: str | None = None
    messages: list[Message] | None = None
    token_ids: list[int] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    answers: tuple[str | int, str | int] | None = None
    """The right and the wrong next token, each as its text or its id."""
    counterfactual: "Prompt | None" = None


def read_prompts(path: Path) -> list[Prompt]:
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".jsonl", ".json"):
        raise InputError(f"{path}: a prompt file ends in .txt, .jsonl or .json")
    text = read_text(path, MAX_FILE_BYTES)
    # Not splitlines(), which also breaks at characters that may stand inside a prompt. Joined files keep their BOMs.
    numbered = enumerate((line.removeprefix("\ufeff") for line in text.split("\n")), 1)
    lines = {f"line {number}": line for number, line in numbered if line.strip()}
    first = next(iter(lines.values()), "").strip()
    if suffix != ".txt" and (first.startswith("[") or first == "{"):
        lines = _items(path, text)
    if not lines:
        raise InputError(f"{path}: the prompt file is empty")
    if len(lines) > MAX_PROMPTS:
        raise InputError(f"{path}: {len(lines):,} prompts is over the limit of {MAX_PROMPTS:,}")
    if suffix == ".txt" and _is_json(list(lines.values())):
        problem = "this is JSON, which a .txt file would run as raw text"
        raise InputError(f"{path}, {next(iter(lines))}: {problem}; use .jsonl or .json as the file's ending")
    for place, line in lines.items():
        if len(line) > MAX_CHARACTERS:
            problem = f"{len(line):,} characters is over the limit of {MAX_CHARACTERS:,}"
            raise InputError(f"{path}, {place}: {problem}; {HOW_TO_SPLIT}")
    if suffix != ".txt":
        return [_parse(path, place, line) for place, line in lines.items()]
    return [Prompt(place, line, text=line) for place, line in lines.items()]


def _is_json(lines: list[str]) -> bool:
    """Says whether the lines are one array or object, or one each, or start as a record of ours does."""

    def is_document(text: str) -> bool:
        try:
            return isinstance(pydantic_core.from_json(text), list | dict)
        except ValueError:
            return False

    starts_a_record = re.match(rf'\s*\[?\s*\{{(.*,)?\s*"({"|".join(_KINDS)})"\s*:', text := "\n".join(lines))
    return bool(starts_a_record) or is_document(text) or all(map(is_document, lines))


def prompt_from(record: object, place: str) -> Prompt:
    """A string stands for its `text`."""
    fields = validated(_Record, {"text": record} if isinstance(record, str) else record, place)
    answers = None if fields.answer is None else (fields.answer, fields.wrong_answer)
    content = fields.text, fields.messages, fields.token_ids, fields.tools, fields.chat_template_kwargs
    return Prompt(place, "", *content, answers, _counterfactual(fields, place))


def _counterfactual(record: _Record, place: str) -> Prompt | None:
    """Reads a text, a list of token ids, or a list of messages, which get the record's own template settings."""
    other, place = record.counterfactual, f"{place}, counterfactual"
    if other is None:
        return None
    if not isinstance(other, list):
        return prompt_from({"text": other}, place)
    if not any(isinstance(item, dict) for item in other):
        return prompt_from({"token_ids": other}, place)
    return prompt_from({"messages": other} | {key: getattr(record, key) for key in _CHAT_KEYS}, place)


def _items(path: Path, text: str) -> dict[str, str]:
    document = _json(text, str(path))
    items = document[: MAX_PROMPTS + 1] if isinstance(document, list) else [document]
    if len(items) > MAX_PROMPTS:
        raise InputError(f"{path}: {len(document):,} prompts is over the limit of {MAX_PROMPTS:,}")
    return {f"item {number}": json.dumps(item, ensure_ascii=False) for number, item in enumerate(items, 1)}


def _parse(path: Path, place: str, line: str) -> Prompt:
    record = _json(line, f"{path}, {place}")
    prompt, name = prompt_from(record, f"{path}, {place}"), record.get("name") if isinstance(record, dict) else None
    return replace(prompt, name=place if name is None else f"{name} ({place})", raw=line)


def _json(text: str, place: str) -> Any:
    try:
        return pydantic_core.from_json(text)
    except ValueError as error:
        reason = error if "\n" in text else str(error).replace("line 1 ", "")
        raise InputError(f"{place}: not valid JSON: {reason}") from error
