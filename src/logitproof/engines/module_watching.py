"""Watches the calls of a PyTorch or MLX model's modules. Neither library is imported before its user has done so."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from logitproof.errors import InputError
from logitproof.formats.stored import Array

ModuleVisit = Callable[[str, Any], None]
"""Sees all that enters or leaves a module, under a name such as `layers.0.mlp.input`."""


class WatchedModule(ABC):
    def __init__(self, module: Any) -> None:
        self._module = module

    @abstractmethod
    def batch_of(self, token_ids: Sequence[int]) -> Any:
        """Returns the ids as the library's tensor of one row."""

    @abstractmethod
    def copy_of(self, value: Any) -> tuple[Array, str] | None:
        """Returns a float tensor's values and the name of its type, or None for anything else."""

    @abstractmethod
    def _watch(self, stack: ExitStack, watch: ModuleVisit) -> None: ...

    @contextmanager
    def watching(self, watch: ModuleVisit) -> Iterator[None]:
        """Puts the model in evaluation mode and watches it. Afterwards it is as it was, whatever was raised."""
        with ExitStack() as stack:
            for _, each in self._named_modules():
                stack.callback(self._set_training, each, each.training)
            self._module.eval()
            self._watch(stack, watch)
            yield

    @abstractmethod
    def _set_training(self, module: Any, mode: bool) -> None:
        """Sets the mode of this module alone."""

    def _named_modules(self) -> list[tuple[str, Any]]:
        """Lists a module that has several names only once."""
        named = {id(each): (name, each) for name, each in reversed(list(self._module.named_modules()))}
        return sorted(named.values(), key=lambda each: each[0])


class _TorchModule(WatchedModule):
    def batch_of(self, token_ids: Sequence[int]) -> Any:
        import torch

        device = next((each.device for each in self._module.parameters() if not each.is_meta), None)
        return torch.tensor([token_ids], device=device)

    def copy_of(self, value: Any) -> tuple[Array, str] | None:
        import torch

        is_plain = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
        if not is_plain or value.is_meta or not value.is_floating_point():
            return None
        return value.detach().to("cpu", torch.float32, copy=True).numpy(), str(value.dtype).removeprefix("torch.")

    def _set_training(self, module: Any, mode: bool) -> None:
        module.training = mode

    def _watch(self, stack: ExitStack, watch: ModuleVisit) -> None:
        import torch

        def before(name: str, _: Any, args: Any, kwargs: Any) -> None:
            watch(f"{name}.input", (args, kwargs))

        def after(name: str, _: Any, __: Any, output: Any) -> None:
            watch(f"{name}.output", output)

        stack.enter_context(torch.no_grad())
        for name, each in self._named_modules():
            # A scripted module takes no hooks.
            if name and not isinstance(each, torch.jit.ScriptModule):
                stack.enter_context(each.register_forward_pre_hook(partial(before, name), with_kwargs=True))
                stack.enter_context(each.register_forward_hook(partial(after, name)))


class _MlxModule(WatchedModule):
    def batch_of(self, token_ids: Sequence[int]) -> Any:
        import mlx.core as mx

        return mx.array([list(token_ids)])

    def copy_of(self, value: Any) -> tuple[Array, str] | None:
        import mlx.core as mx

        if not isinstance(value, mx.array) or not mx.issubdtype(value.dtype, mx.floating):
            return None
        try:
            mx.eval(values := value.astype(mx.float32))
        except ValueError:  # Within a compiled function, an array has no values.
            return None
        return np.array(values), str(value.dtype).removeprefix("mlx.core.")

    def _set_training(self, module: Any, mode: bool) -> None:
        module._set_training_mode(mode)

    def _watch(self, stack: ExitStack, watch: ModuleVisit) -> None:
        def watched(name: str, kind: type[Any]) -> type:
            def call(module: Any, *args: Any, **kwargs: Any) -> Any:
                watch(f"{name}.input", (args, kwargs))
                watch(f"{name}.output", output := kind.__call__(module, *args, **kwargs))
                return output

            return type(kind.__name__, (kind,), {"__call__": call})

        # MLX has no hooks, and Python looks `__call__` up in the class, so each module gets a subclass of its own.
        for name, each in self._named_modules():
            if name and callable(each):
                stack.callback(setattr, each, "__class__", type(each))
                each.__class__ = watched(name, type(each))


def is_module(value: object) -> bool:
    return _kind_of(value) is not None


def watched_module(module: object) -> WatchedModule:
    if (kind := _kind_of(module)) is None:
        raise InputError(f"only a torch.nn.Module or an mlx.nn.Module can be recorded, not a {type(module).__name__}")
    return kind(module)


def _kind_of(value: object) -> type[WatchedModule] | None:
    kinds: dict[str, type[WatchedModule]] = {"torch.nn": _TorchModule, "mlx.nn": _MlxModule}
    imported = (library for library in kinds if sys.modules.get(library))
    return next((kinds[library] for library in imported if isinstance(value, sys.modules[library].Module)), None)
