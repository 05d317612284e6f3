"""A guess changes transformers in a way in which the engine, or the file, might differ from it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from logitproof.engines.any_family.watched import Patch, WatchedNetwork
from logitproof.graph.weights import Weight

SettingPath = tuple[str, ...]
"""The key of a setting in the config, followed by those within its dictionaries."""


@dataclass(frozen=True)
class NetworkEdit:
    settings: Mapping[SettingPath, Any] = field(default_factory=dict)
    weights: Mapping[str, Weight] = field(default_factory=dict)
    """Other values for some of the checkpoint's tensors."""
    patch: Patch | None = None


@dataclass(frozen=True, eq=False)
class Guess:
    cause: str
    claim: str
    """What the engine does, as a sentence in which `{}` is the value."""
    edit: Callable[[Any], NetworkEdit]
    """Takes the value."""
    value: Any = None
    guesses: tuple[float, ...] = ()
    """Where to start fitting the value. A guess without any has nothing to fit."""
    source_value: Any = None
    """What the value is in the source."""
    mended: Callable[[Any], Mapping[str, Weight]] | None = None
    """If other tensors in the file would mend it, this takes the value and gives those that are known."""
    is_files_own: bool = False
    """The file's tensors visibly differ from the source's in this way, so it is to blame whatever the engine."""
    is_harmless: bool = False

    @property
    def statement(self) -> str:
        return self.claim.replace("{}", f"{self.value:.7g}" if isinstance(self.value, float) else repr(self.value))


def with_guesses(reference: WatchedNetwork, guesses: Sequence[Guess]) -> WatchedNetwork:
    """This raises EngineError if transformers refuses the changed config."""
    network, edits = reference.network, [each.edit(each.value) for each in guesses]
    settings = {path: value for each in edits for path, value in each.settings.items()}
    weights = {name: weight for each in edits for name, weight in each.weights.items()}
    if settings or weights:
        config = copy.deepcopy(network.config)
        for (*outer, key), value in settings.items():
            holder = vars(config.get_text_config())
            for name in outer:
                holder = holder[name]
            holder[key] = value
        network = network.changed(config, weights)
    patches = [each.patch for each in edits if each.patch]
    return replace(reference, network=network, patches=(*reference.patches, *patches))
