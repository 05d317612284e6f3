"""Downloads the base of an adapter, and says what a user should know about their merge."""

import re
from pathlib import Path

from logitproof.errors import InputError
from logitproof.formats.adapter_config import is_adapter, local_base, missing_base, read_adapter_config
from logitproof.formats.safetensors_reader import read_merge
from logitproof.model.hub import download_model
from logitproof.model.hub_names import HubName

# The oldest models, such as gpt2, are still named without their owner.
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def with_base_fetched(path: Path) -> Path:
    """Puts an adapter's base into the Hub's cache, unless it is on disk. Returns the path, which may be any model's."""
    if is_adapter(path) and not local_base(path):
        config = read_adapter_config(path)
        name = config.base_model_name_or_path
        # A mistyped path must not turn into a request to the Hub.
        if not _HUB_NAME.fullmatch(name) or Path(name.partition("/")[0][:100]).exists():
            raise missing_base(path)
        try:
            download_model(HubName(name, config.revision))
        except InputError as error:
            raise missing_base(path, str(error).removeprefix(f"{name}: ")) from error
    return path


def tied_merge_note(path: Path) -> str | None:
    """Returns a caution if merging this adapter gives another model than the one that was trained."""
    if not (is_adapter(path) and read_merge(path).changes_tied_matrix):
        return None
    return (
        "The adapter updates a matrix that the base shares between its embedding and its output head. As in PEFT, "
        "the merge changes both by each update, so the merged model is not quite the one that was trained."
    )
