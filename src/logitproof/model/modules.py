"""Lists the modules that sentence-transformers runs one after another, as its `modules.json` names them."""

from pathlib import Path

import pydantic_core
from pydantic import BaseModel, RootModel

from logitproof.errors import InputError
from logitproof.formats.adapter_config import base_folder
from logitproof.formats.files import read_text
from logitproof.formats.safetensors_reader import SINGLE_FILE
from logitproof.formats.validation import validated

MODULES_FILE = "modules.json"
MODULE_CONFIG = "config.json"


class Module(BaseModel):
    type: str
    path: str
    """The folder that holds its files. It is empty for the model itself."""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2]


def modules_folder(folder: Path) -> Path:
    """An adapter that lists no modules has those of its base."""
    return folder if (folder / MODULES_FILE).is_file() else base_folder(folder)


def read_modules(folder: Path) -> list[Module]:
    if not (path := modules_folder(folder) / MODULES_FILE).is_file():
        return []
    try:
        listed = pydantic_core.from_json(read_text(path, 2**20))
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    modules = validated(RootModel[list[Module]], listed, path).root
    for module in modules:
        is_beside = Path(module.path).name == module.path and module.path != ".."
        if not is_beside or (module.kind in ("Pooling", "Dense") and not module.path):
            raise InputError(f"{path}: a module's path must name a folder beside it, not {module.path!r}")
    return modules


def further_modules(folder: Path) -> list[Module]:
    """Returns the modules that change an embedding, other than pooling and normalization."""
    return [each for each in read_modules(folder) if each.kind not in ("Transformer", "Pooling", "Normalize")]


def module_files(folder: Path) -> list[str]:
    """Returns the paths within a checkpoint at which its modules may keep their settings and weights."""
    own = read_modules(folder) if (folder / MODULES_FILE).is_file() else []
    return [f"{each.path}/{name}" for each in own if each.path for name in (MODULE_CONFIG, SINGLE_FILE)]
