"""A setting is declared once, and the commands, `conf/` and the Python API must follow it."""

import inspect
from typing import Annotated, Literal, get_args

import pytest
import typer
from pydantic import PositiveInt
from typer.testing import CliRunner

from logitproof import api
from logitproof.cli.options import with_options
from logitproof.evidence.settings import ModelCheck
from logitproof.formats.options import MemoryLimit, OneOrMore, Option, options_of
from logitproof.formats.validation import Closed
from tests.check_conf import conf_of

CHECKS = {check.model_fields["name"].default: check for check in get_args(ModelCheck)}


@pytest.mark.parametrize("name", CHECKS)
def test_conf_holds_each_setting_as_it_is_declared(name):
    assert options_of(CHECKS[name]).keys() == CHECKS[name].model_fields.keys() - {"name"}
    path, text = conf_of(CHECKS[name])
    assert path.read_text() == text, "change a default in the settings class, and run `make conf`"


@pytest.mark.parametrize("name", sorted(CHECKS.keys() & set(api.__all__)))
def test_a_function_takes_each_setting_of_its_check(name):
    parameters = inspect.signature(getattr(api, name)).parameters
    # A function's report is in its `folder`.
    for key in options_of(CHECKS[name]).keys() - {"html"}:
        default, declared = parameters[key].default, CHECKS[name].model_fields[key].default
        if default not in (None, inspect.Parameter.empty):
            assert declared in (default, list(default) if isinstance(default, str | tuple) else default), key


def test_a_command_gets_only_the_settings_that_were_given():
    class Settings(Closed):
        count: Annotated[PositiveInt, Option("How many.", "N")] = 3
        mode: Annotated[Literal["a", "b"], Option("Which.")] = "a"
        items: Annotated[OneOrMore, Option("An item.", flag="item", repeated=True)]
        memory: MemoryLimit = None

    app, got = typer.Typer(rich_markup_mode=None), {}
    app.command()(with_options(Settings)(lambda **options: got.update(options)))
    done = CliRunner().invoke(app, ["--item", "x", "--item", "y", "--count", "3", "--memory", "2G"])
    assert got == {"items": ["x", "y"], "count": 3, "memory": "2G", "no_replay": False, "json": False}, done.output
    text = " ".join(CliRunner().invoke(app, ["--help"]).output.split())
    assert "--count N How many. [default: 3; x>=1] --mode a|b Which. [default: a]" in text
    assert "An item. May be repeated. [required]" in text
