"""Writes `conf/check/` from the checks' settings classes: `python -m tests.check_conf`, or `make conf`."""

import textwrap
from typing import get_args

import yaml

from logitproof.evidence.settings import ModelCheck
from logitproof.formats.options import options_of
from logitproof.locations import CONF


def conf_of(check):
    name = check.model_fields["name"].default
    lines = ["# `make conf` writes this file from the check's settings class.", f"name: {name}"]
    for key, option in options_of(check).items():
        field = check.model_fields[key]
        choices = [each for part in (field.annotation, *get_args(field.annotation)) for each in get_args(part)]
        choices = ", ".join(each for each in choices if isinstance(each, str))
        comment = f"{option.help} One of {choices}." if choices else option.help
        value = yaml.safe_dump([field.default], default_flow_style=True)[1:-2] if not field.is_required() else "???"
        lines += [*(f"# {line}" for line in textwrap.wrap(comment, 118)), f"{key}: {value}"]
    return CONF / "check" / f"{name}.yaml", "\n".join(lines) + "\n"


if __name__ == "__main__":
    for path, text in map(conf_of, get_args(ModelCheck)):
        path.write_text(text)
