"""Runs a chat template as transformers does, within limits, because it comes from a model file."""

import copy
import itertools
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedEnvironment

from logitproof.errors import InputError

MAX_STEPS = 2_000_000
_MAX_SIZE = 2**20
"""This limits the result of one product or power, in bits of a number or in items of a text or a list."""
# Some templates print today's date, which would make a run depend on its day.
_TODAY = datetime(2025, 1, 1)


class ChatRefused(InputError):
    """The template itself says that it takes no such chat."""


class _GenerationTag(Extension):
    """transformers' marker around the assistant's words; it changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(SandboxedEnvironment):
    """It lets a template change a list, as llama.cpp does. transformers does not."""

    # One such operation is a single step, however long it takes.
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag])
        self.filters["tojson"] = _to_json

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        match operator, left, right:
            case "**", int(), int():
                size = left.bit_length() * right
            case "*", int(), int():
                size = left.bit_length() + right.bit_length()
            case "*", int(), str() | list() | tuple():
                size = left * len(right)
            case "*", str() | list() | tuple(), int():
                size = len(left) * right
            case _:
                size = 0
        if size > _MAX_SIZE:
            raise TemplateError(f"the result of a {operator} in it is too large")
        return super().call_binop(context, operator, left, right)


def syntax_problem(template: str) -> str | None:
    try:
        _Sandbox().parse(template)
    except TemplateSyntaxError as error:
        return f"line {error.lineno}: {error.message}"
    except RecursionError:
        return "it nests too deeply"
    return None


def render_template(template: str, variables: Mapping[str, Any]) -> str:
    try:
        compiled, variables = _compiled(template), copy.deepcopy(variables)
        with _step_budget():
            text = compiled.render({"raise_exception": _refuse, "strftime_now": _TODAY.strftime, **variables})
        if not text.encode():
            raise TemplateError("it renders nothing")
    except ChatRefused:
        raise
    except Exception as error:  # A template is a program and can raise anything.
        raise InputError(f"the chat template failed: {error}") from error
    return text


@lru_cache(16)
def _compiled(template: str) -> Template:
    return _Sandbox().from_string(template)


@contextmanager
def _step_budget() -> Iterator[None]:
    """The sandbox limits what a template can reach, but not how long it loops."""
    steps = itertools.count()

    def count(*_: Any) -> Any:
        if next(steps) > MAX_STEPS:
            raise TemplateError(f"it ran for more than {MAX_STEPS:,} steps")
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(previous)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ChatRefused(f"the chat template failed: {message}")
