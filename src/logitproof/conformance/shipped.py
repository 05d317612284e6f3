"""The engines for which a command is shipped, so that `--engine` can name them."""

import shlex
import sys
from importlib import metadata
from typing import Any

from logitproof.conformance.settings import CHECKPOINT, GGUF_TYPES
from logitproof.errors import InputError
from logitproof.locations import EXAMPLES

_USUAL_TYPES = {"mlx-lm": (CHECKPOINT,), "tinygrad": GGUF_TYPES}


def with_engine_chosen(given: dict[str, Any]) -> dict[str, Any]:
    """Completes the arguments of `conform`, which name an engine, a command or neither."""
    if "command" in given and "engine" in given:
        raise InputError("give --engine or --command, and not both")
    if (name := given.get("engine")) not in _USUAL_TYPES:
        return {"engine": "none" if "command" in given else "llamacpp"} | given
    try:
        label = f"{name} {metadata.version(name)}"
    except metadata.PackageNotFoundError:
        raise InputError(f"{name} is not installed; `pip install {name}` adds it") from None
    script = EXAMPLES / f"trace_{name.replace('-', '_')}.py"
    command = f"{shlex.join([sys.executable, str(script)])} {{model}} {{tokens}} {{trace}}"
    types = given.get("types") or _USUAL_TYPES[name]
    return {"label": label} | given | {"engine": "none", "command": command, "types": types}
