"""A setting is declared once. Reading `config.json`, reading a GGUF and writing one all follow from that."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, get_args, get_origin

from logitproof.families.config_keys import Config
from logitproof.families.gguf_keys import ArchitectureKeys
from logitproof.families.limits import NOT_GIVEN
from logitproof.formats.gguf_writer import Plain
from logitproof.graph.rope import single

Rule = Callable[[Any], Any]
"""A rule computes a value from the model's other settings, which are read as it asks for them."""


@dataclass(frozen=True, kw_only=True)
class Key:
    """Says how one setting is stated. `default`, `null`, `absent` and `zero` are each a value or a rule."""

    kind: Any = Any
    """The setting's annotation gives its type and its limits. A tuple has a value for each block."""
    hf: str | Rule | None = None
    """The key of `config.json`, or a rule where there is no single key."""
    default: Any = NOT_GIVEN
    """transformers uses this where the config lacks the key. The family's `defaults` override it."""
    null: Any = NOT_GIVEN
    """transformers uses this where the key is null, and also where it is absent and has no default."""
    gguf: str | None = None
    """The GGUF key, after the architecture's name. With none, llama.cpp always uses `absent`, or else `default`."""
    absent: Any = NOT_GIVEN
    """llama.cpp uses this where the file lacks the key."""
    zero: Any = NOT_GIVEN
    """llama.cpp uses this where the key is 0, and also where it is absent and `absent` is not given."""
    read: Rule | None = None
    """This rule replaces the plain reading of the GGUF key."""
    write: Rule | None = None
    """This rule gives the value to store, None to store nothing, or a dict of several keys."""
    written: bool = True
    needed: bool = False
    """llama.cpp refuses a file without the key, although we can tell the model from the other keys."""
    ignored: bool = False
    """llama.cpp ignores the key, although transformers has the setting."""
    when: Rule | None = None
    """Unless this rule holds, the setting is None, and is neither read nor written."""

    def from_config(self, model: "DeclaredSettings") -> Any:
        if not isinstance(self.hf, str):
            return _resolved(self.hf or self.default, model)
        value = model.config.values[self.hf]
        if value in (None, NOT_GIVEN) and self.null is not NOT_GIVEN:
            return _resolved(self.null, model)
        if value is NOT_GIVEN:
            raise model.config.error(f"{self.hf} is missing")
        return model.config.checked(self.hf, value, self.kind)

    def from_gguf(self, model: "DeclaredSettings") -> Any:
        if self.gguf is None:
            return _resolved(self.default if self.absent is NOT_GIVEN else self.absent, model)
        if self.read:
            return self.read(model)
        if get_origin(self.kind) is tuple:
            return model.keys.by_block(self.gguf, get_args(self.kind)[0], _resolved(self.absent, model))
        return model.keys.get(self.gguf, self.kind, _resolved(self.absent, model), _resolved(self.zero, model))

    def to_gguf(self, model: "DeclaredSettings", value: Any) -> dict[str, Plain]:
        if not (self.gguf and self.written and self.applies(model)):
            return {}
        value = self.write(model) if self.write else value
        keys = value if isinstance(value, dict) else {self.gguf: list(value) if isinstance(value, tuple) else value}
        return {name: each for name, each in keys.items() if each is not None}

    def applies(self, model: "DeclaredSettings") -> bool:
        return self.when is None or bool(self.when(model))


def _resolved(value: Any, model: "DeclaredSettings") -> Any:
    return value(model) if callable(value) else value


class _Declaration:
    """Stands for a setting in its class, and reads the value when a model is first asked for it."""

    def __init__(self, **given: Any) -> None:
        self.given = given

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, model: "DeclaredSettings | None", owner: type) -> Any:
        if model is None:
            return self
        declared, value = model.declarations[self.name], None
        if declared.applies(model):
            value = declared.from_config(model) if model.is_from_config else declared.from_gguf(model)
        # GGUF stores float32, so both sides compute with that. A `config_key` only feeds rules, and stays exact.
        if isinstance(value, float) and (declared.gguf or declared.hf != self.name):
            value = single(value)
        vars(model)[self.name] = None if value is NOT_GIVEN else value
        return vars(model)[self.name]


def key(hf: str | Rule | None = None, gguf: str | None = None, **more: Any) -> Any:
    """Declares a setting. The annotation is its type, and the arguments are those of `Key`."""
    return _Declaration(**vars(Key()) | {"hf": hf, "gguf": gguf} | more)


def override(**changes: Any) -> Any:
    """Changes some arguments of an inherited declaration."""
    return _Declaration(**changes)


def config_key(default: Any = NOT_GIVEN) -> Any:
    """Declares a key of `config.json` that has the attribute's own name, and that no GGUF key matches."""
    return key(_OWN_NAME, default=default)


def fixed(gguf: str, value: Any, *, absent: Any = NOT_GIVEN, **more: Any) -> Any:
    """Declares a GGUF key for which the reference implements just one value, which a rule may give."""

    def read(model: DeclaredSettings) -> Any:
        return model.keys.require(gguf, _resolved(value, model), absent=_resolved(absent, model))

    return key(gguf=gguf, default=value, read=read, **more)


_OWN_NAME = "<own name>"


class DeclaredSettings:
    """An instance holds one model's value of each declared setting. A plain attribute is a setting with no key."""

    declarations: ClassVar[dict[str, Key]]
    defaults: ClassVar[dict[str, Any]] = {}
    """These are transformers' defaults, by config key. They add to those of the base classes."""
    overriding_names: ClassVar[Mapping[str, str]] = {}
    """This maps other names of config keys to the declared ones. Where a config has both, the other name wins."""
    fallback_names: ClassVar[Mapping[str, str]] = {}
    """These other names count only where the config lacks the declared one."""
    inert_keys: ClassVar[list[str]] = []
    """These patterns match config keys that published checkpoints carry to no effect."""
    variant_keys: ClassVar[list[str]] = []
    """transformers reads these config keys and we do not, so a model that sets one has no native reference."""

    # Rules may use the one of these that the settings are being read from.
    config: Config
    keys: ArchitectureKeys

    def __init_subclass__(cls) -> None:
        """Collects the declarations of all base classes, each with the changes that later classes make to it."""
        found: dict[str, Key] = {}
        kinds: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            kinds |= vars(base).get("__annotations__", {})
            for name, attribute in vars(base).items():
                if isinstance(attribute, _Declaration):
                    declared = replace(found.get(name, Key()), **attribute.given | {"kind": kinds.get(name, Any)})
                    found[name] = replace(declared, hf=name) if declared.hf == _OWN_NAME else declared
        cls.declarations = {name: each for name, each in found.items() if isinstance(getattr(cls, name), _Declaration)}

    @classmethod
    def config_defaults(cls) -> dict[str, Any]:
        """Returns each config key that the family reads, with its default."""
        defaults = {each.hf: each.default for each in cls.declarations.values() if isinstance(each.hf, str)}
        for base in reversed(cls.__mro__):
            defaults |= vars(base).get("defaults", {})
        return defaults

    @classmethod
    def read_config(cls, values: Mapping[str, Any], path: Path) -> tuple[Self, tuple[str, ...]]:
        """Parses `config.json` as transformers does. Returns the settings and the unused keys."""

        def renamed(names: Mapping[str, str]) -> dict[str, Any]:
            return {declared: values[other] for other, declared in names.items() if other in values}

        model, given = cls(), {**renamed(cls.fallback_names), **values, **renamed(cls.overriding_names)}
        model.config = Config(path, {name: given.get(name, usual) for name, usual in cls.config_defaults().items()})
        inert = (*cls.inert_keys, *cls.fallback_names, *cls.overriding_names)
        return model._read_all(), model.config.unused(given, inert, cls.variant_keys)

    @classmethod
    def read_keys(cls, keys: ArchitectureKeys) -> Self:
        """Reads a GGUF's keys as llama.cpp does."""
        model = cls()
        model.keys = keys
        return model._read_all()

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Makes a model from settings that are already read."""
        model = cls()
        vars(model).update(values)
        return model

    def gguf_keys(self) -> dict[str, Plain]:
        """Returns the keys that come nearest to the settings. Only reading them back shows whether they hold all."""
        keys: dict[str, Plain] = {}
        for name, declared in self.declarations.items():
            keys |= declared.to_gguf(self, getattr(self, name))
        return keys

    def changed(self, **changes: Any) -> Self:
        if unknown := [name for name in changes if not hasattr(self, name)]:
            raise TypeError(f"{type(self).__name__} has no setting {unknown[0]!r}")
        return self.of(vars(self) | changes)

    def changed_to(self, other: "DeclaredSettings") -> Self:
        """Returns these settings with another model's values. One that its family lacks is as if it had no key."""
        changes = {}
        for name, declared in self.declarations.items():
            unstated = declared.zero if declared.absent is NOT_GIVEN else declared.absent
            if hasattr(other, name):
                changes[name] = getattr(other, name)
            elif unstated is not NOT_GIVEN and not callable(unstated):
                changes[name] = unstated
        return self.changed(**changes)

    def check(self) -> None:
        """Refuses settings that contradict each other, or that the reference does not implement."""

    @property
    def is_from_config(self) -> bool:
        return "config" in vars(self)

    def refuse(self, problem: str | None, gguf: str) -> None:
        """Raises an error if there is a problem. For a GGUF, the error points at the given key."""
        if problem:
            raise self.config.error(problem) if self.is_from_config else self.keys.error(gguf, problem)

    def variant(self, what: str) -> Exception:
        return (self.config if self.is_from_config else self.keys).variant(what)

    def _read_all(self) -> Self:
        values = {name: getattr(self, name) for name in self.declarations}
        self.check()
        return self.of(values)
