"""Turns a check's settings into a command's options, and names the arguments that several commands share."""

from collections.abc import Callable, Collection, Iterator
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any, get_args

import typer
from pydantic import BaseModel, BeforeValidator
from pydantic.fields import FieldInfo
from typer import Argument, Option

from logitproof.formats import options as declared

CHECKPOINT_NAMES = "checkpoint folder, Hugging Face id[@revision], or built-in name such as smollm2-135m"
GGUF_NAMES = "GGUF file or its first shard, Ollama name, or GGUF on Hugging Face such as owner/repo:Q4_K_M"

ModelArgument = Annotated[str, Argument(metavar="MODEL", help=f"A {GGUF_NAMES}; or a {CHECKPOINT_NAMES}.")]
RunArgument = Annotated[str, Argument(metavar="RUN", help="A run's id, its first digits, or a result folder.")]
SourceOption = Annotated[
    str | None,
    Option(
        "--source", metavar="SRC", help="A checkpoint whose tokenizer to use. A GGUF of no native family needs one."
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Also print what was compared, and what was not checked.")]
NoReplay = Annotated[bool, Option("--no-replay", help="Compute the result again, even if the same run is stored.")]

ByCode = Annotated[str | None, Option(metavar="HASH", help="Runs of this code hash or git commit.")]
ByModel = Annotated[str | None, Option(metavar="NAME", help="Runs of this model, by name, path or content hash.")]
ByFamily = Annotated[str | None, Option(metavar="NAME", help="Runs of this family, such as qwen2.")]
ByCheck = Annotated[str | None, Option(metavar="NAME", help="Runs of this check, such as ablate.")]
ByProperty = Annotated[
    list[str] | None, Option("--property", metavar="NAME", help="Runs of models with this, such as untied_head.")
]

Command = Callable[..., None]


def with_options(
    settings: type[BaseModel], *, only: Collection[str] | None = None, verbose: bool = False
) -> Callable[[Command], Command]:
    """Gives a command an option for each setting that is not among its own parameters, and the usual switches.

    The command's `**options` gets the switches, and the settings that the user gave. The others come from `conf/`.
    """

    def decorate(command: Command) -> Command:
        own = {name: each for name, each in signature(command).parameters.items() if each.kind != each.VAR_KEYWORD}
        derived = {
            name: _parameter(name, settings.model_fields[name], option)
            for name, option in declared.options_of(settings).items()
            if name not in own and (only is None or name in only)
        }
        switches = ({"verbose": Verbose} if verbose else {}) | {"no_replay": NoReplay, "json": Json}

        @wraps(command)
        def run(invocation: Any, **values: Any) -> None:
            unset = [name for name in derived if invocation.get_parameter_source(name).name == "DEFAULT"]
            command(**{name: value for name, value in values.items() if name not in unset})

        run.__signature__ = Signature(  # type: ignore[attr-defined]
            [
                Parameter("invocation", Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context),
                *own.values(),
                *derived.values(),
                *(_keyword(name, annotation, default=False) for name, annotation in switches.items()),
            ]
        )
        return run

    return decorate


def _parameter(name: str, field: FieldInfo, option: declared.Option) -> Parameter:
    """Typer parses numbers and switches. Any other value goes to the settings class as text."""
    parts = [*_parts_of(field.annotation), *field.metadata]
    has_own_parser = any(isinstance(part, BeforeValidator) for part in parts)
    kind: Any = next((each for each in (bool, int, float) if each in parts and not has_own_parser), str)
    bounds = [part.ge for part in parts if hasattr(part, "ge")] + [part.gt + 1 for part in parts if hasattr(part, "gt")]
    info = Option(
        "--" + (option.flag or name).replace("_", "-"),
        help=f"{option.help} May be repeated." if option.repeated else option.help,
        metavar=option.metavar or "|".join(part for part in parts if isinstance(part, str)) or None,
        min=max(bounds, default=None) if kind is int else None,
    )
    default = Parameter.empty if field.is_required() else field.default
    if isinstance(default, list):
        default = None if option.repeated else ",".join(default)
    return _keyword(name, Annotated[(list[str] if option.repeated else kind) | None, info], default)


def _parts_of(annotation: Any) -> Iterator[Any]:
    """Yields the types, literal values and constraints within an annotation."""
    yield annotation
    for part in get_args(annotation) or getattr(annotation, "metadata", ()):
        yield from _parts_of(part)


def _keyword(name: str, annotation: Any, default: Any) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
