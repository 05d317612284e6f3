"""The YAML files of `conf/`, read without Hydra."""

from pathlib import Path
from typing import Any

import yaml

from logitproof.errors import InputError, suggestion
from logitproof.formats.files import read_text
from logitproof.locations import CONF, models_home

MAX_CONF_BYTES = 2**18


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Refuses a key that is given twice, where PyYAML would quietly keep the last."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key.value, str) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value if isinstance(key.value, str) else None)
        return super().construct_mapping(node, deep)


def conf_files(group: str) -> dict[str, Path]:
    """Finds a group's files by name. A workspace may add model profiles, but cannot replace a shipped one."""
    roots = [models_home() / "conf", CONF] if group == "model" else [CONF]
    paths = (path for root in roots for path in sorted((root / group).glob("[!.]*"), reverse=True))
    return {path.stem: path for path in paths if path.suffix.lower() in (".yaml", ".yml")}


def require_conf(group: str, name: str) -> str:
    if name not in (known := conf_files(group)):
        raise InputError(f"unknown {group} {name!r}; {suggestion(name, known)}")
    return name


def read_conf(group: str, name: str) -> dict[str, Any]:
    path = conf_files(group)[require_conf(group, name)]
    try:
        values = yaml.load(read_text(path, MAX_CONF_BYTES), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid YAML: {str(error).splitlines()[0]}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path}: expected lines of `key: value`, with a space after each colon")
    return values
