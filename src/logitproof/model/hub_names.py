"""The ways in which people name something on the Hugging Face Hub, and the GGUF files that such a name means."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from logitproof.errors import InputError

_HOST = re.compile(r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/|hf://", re.IGNORECASE)
_NAME = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^\s:]+?))?"
    r"(?::(?P<tag>[\w./-]+)|/(?:(?:blob|resolve|tree|raw)/(?P<browsed>refs/pr/\d+|[^/]+)(?:/|$))?(?P<path>.*))?"
)
_SHARD = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
# A type's name ends a file's name, as in model-UD-Q4_K_XL.gguf.
_TYPE = re.compile(r"(?:UD-)?[^-./]+(?=\.gguf$)", re.IGNORECASE)
_SIDE_FILE = re.compile(r"mmproj|imatrix|(?:^|/)\._", re.IGNORECASE)
_LISTED = 30


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str | None = None
    tag: str | None = None
    """A quantization, such as Q4_K_M."""
    path: str | None = None
    """This names a file or a folder in the repository."""
    has_host: bool = False

    @property
    def names_a_file(self) -> bool:
        return (self.path or "").lower().endswith(".gguf")

    @property
    def folder(self) -> str:
        """Returns how the path of each file in the named folder starts."""
        return f"{self.path.rstrip('/')}/" if self.path else ""


def hub_name_of(typed: str) -> HubName | None:
    """Returns None for what is more likely a mistyped path, which must not turn into a request to the Hub."""
    name = parse_hub_name(typed)
    return name if name and (name.has_host or not Path(name.repository.partition("/")[0]).exists()) else None


def parse_hub_name(text: str) -> HubName | None:
    host = _HOST.match(text := text.strip())
    address, _, query = text[host.end() :].partition("#")[0].partition("?") if host else (text, "", "")
    # A revision may hold slashes, unless a file follows it.
    pinned = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)@([^\s:]+)(?<!\.gguf)", address)
    if pinned:
        return HubName(pinned[1], pinned[2], has_host=bool(host))
    if not (parts := _NAME.fullmatch(address)):
        return None
    shown = re.search(r"show_file_info=([^&]+)", query)
    revision, path = parts["revision"] or parts["browsed"], parts["path"] or (shown and shown[1])
    if host:
        revision, path = revision and unquote(revision), path and unquote(path)
    name = HubName(parts["repository"], revision, parts["tag"], path or None, bool(host))
    # Without a host, anything else is more likely a mistyped path.
    return name if host or name.names_a_file or not (name.path or name.repository.lower().endswith(".gguf")) else None


def joined_shards(files: Sequence[str]) -> dict[str, list[str]]:
    """Maps each GGUF among the files, named without a shard's number, to its shards in order."""
    models: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf"):
            models.setdefault(_SHARD.sub("", file), []).append(file)
    return models


def meant_models(name: HubName, models: Collection[str]) -> list[str]:
    """Returns those of a repository's GGUF files that `name` could mean."""
    if name.names_a_file or (name.tag or "").lower().endswith(".gguf"):
        wanted = _SHARD.sub("", name.path or name.tag or "")
        return [wanted] if wanted in models else [each for each in models if each.endswith(f"/{wanted}")]
    inside = [each for each in models if each.startswith(name.folder) and not _SIDE_FILE.search(each)]
    # Ollama gives this tag to a name that has none.
    return _tagged(inside, name.tag) if name.tag not in (None, "latest") else inside


def chosen_gguf(name: HubName, files: Sequence[str]) -> list[str]:
    """Picks the one model that `name` means among a repository's files, and returns its shards in order."""
    chosen = meant_models(name, models := joined_shards(files))
    if len(chosen) == 1:
        return models[chosen[0]]
    if not models:
        raise InputError(f"{name.repository} holds no GGUF file")
    problem = (
        f"has {len(chosen)} GGUF models" if chosen else f"has no GGUF model {name.tag or name.path or ''}".rstrip()
    )
    listed = chosen or list(models)
    choices = ", ".join(listed[:_LISTED]) + (f" and {len(listed) - _LISTED} more" if len(listed) > _LISTED else "")
    raise InputError(f"{name.repository} {problem}. Add :TYPE or /FILE to its name, for one of {choices}")


def _tagged(models: list[str], tag: str | None) -> list[str]:
    """Q4_K_M means the file of exactly that type where there is one, and UD-Q4_K_M only where there is none."""
    exact = [each for each in models if (found := _TYPE.search(each)) and found[0].lower() == str(tag).lower()]
    ending = re.compile(rf"(?:^|[-._/]){re.escape(str(tag))}\.gguf$", re.IGNORECASE)
    return exact or [each for each in models if ending.search(each)]
