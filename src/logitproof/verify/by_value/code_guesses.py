"""Guesses about positions, masks, heads and norms, which transformers handles alike in most families."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from logitproof.engines.any_family.network import LazyNetwork
from logitproof.engines.any_family.watched import Patch
from logitproof.engines.transformers_loading import is_encoder
from logitproof.verify.by_value.guess import Guess, NetworkEdit

_Rotate = Callable[..., tuple[Tensor, Tensor]]
# Some numbers are in transformers' code and not in the config. Each has its cause, and factors to start a fit from.
_ATTRIBUTES = {
    "scaling": ("attention_scale", "It scales the scores by", (0.5, 2.0)),
    **dict.fromkeys(("variance_epsilon", "eps"), ("norm_epsilon", "It gives a norm the epsilon", (0.1, 10.0))),
}


def code_guesses(network: LazyNetwork, stage: int, first_wrong: int) -> Iterator[Guess]:
    """`first_wrong` is the position of the first token that differs."""
    if not 0 <= stage < len(network.blocks):
        return

    def masked(cause: str, claim: str, sees: Callable[[Tensor], Tensor], value: int | None = None) -> Guess:
        return Guess(cause, claim, lambda _: NetworkEdit(patch=_mask(sees)), value)

    yield masked("causal_mask", "It lets each token see the later ones.", lambda behind: behind == behind)
    if is_encoder(network.config):
        yield masked("causal_mask", "It hides the later tokens from each token.", lambda behind: behind >= 0)
    else:
        yield masked("sliding_window", "It applies no sliding window.", lambda behind: behind >= 0)
    for size in filter(None, (first_wrong, first_wrong + 1)):
        claim = "It applies a sliding window of {} tokens."
        yield masked("sliding_window", claim, lambda behind, size=size: (behind >= 0) & (behind < size), size)  # type: ignore[misc]
    for attribute, (cause, words, factors) in _ATTRIBUTES.items():
        own = {getattr(each, attribute, None) for each in network.blocks[stage].modules()}
        for value in sorted(each for each in own if isinstance(each, float) and each > 0):
            claim, starts = f"{words} {{}}, where transformers has {value:.7g}.", tuple(value * x for x in factors)
            yield Guess(cause, claim, partial(_with_attribute, attribute, value), value, starts, value)
    code = vars(sys.modules[type(network.blocks[stage]).__module__])
    if "repeat_kv" in code:
        tiled = _replacing(code, "repeat_kv", lambda _, heads, count: heads.repeat(1, count, 1, 1))
        yield Guess("gqa_mapping", "Query head h reads key head h mod kv_heads.", lambda _: NetworkEdit(patch=tiled))
    for cause, claim, rotate, neighbours in _ROTATIONS if "apply_rotary_pos_emb" in code else ():
        patch = _replacing(code, "apply_rotary_pos_emb", rotate)
        yield Guess(cause, claim, partial(_patched, patch), neighbours)


def _patched(patch: Patch, _: Any) -> NetworkEdit:
    return NetworkEdit(patch=patch)


def _mask(sees: Callable[[Tensor], Tensor]) -> Patch:
    """Gives every block the mask in which a query `sees` the keys that are so many positions behind it."""

    def changed(value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.ndim == 4 and value.shape[1] == 1 and value.is_floating_point()):
            return value
        behind = torch.arange(value.shape[2])[:, None] - torch.arange(value.shape[3])
        return torch.where(sees(behind), 0, torch.finfo(value.dtype).min).expand_as(value)

    def before(_: Any, args: Any, kwargs: Any) -> Any:
        return (*args[:1], *map(changed, args[1:])), {
            key: changed(x) if "mask" in key else x for key, x in kwargs.items()
        }

    @contextmanager
    def patch(network: LazyNetwork) -> Iterator[None]:
        with ExitStack() as hooks:
            for block in network.blocks:
                hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
            yield

    return patch


def _with_attribute(name: str, own: float, value: float) -> NetworkEdit:
    """Changes the attribute in every module that has the value `own`."""

    @contextmanager
    def patch(network: LazyNetwork) -> Iterator[None]:
        with ExitStack() as undo:
            for module in [each for each in network.module.modules() if vars(each).get(name) == own]:
                undo.callback(setattr, module, name, own)
                setattr(module, name, value)
            yield

    return NetworkEdit(patch=patch)


def _replacing(code: dict[str, Any], name: str, function: Callable[..., Any]) -> Patch:
    """Puts `function` in the place of one in a family's code. It is given that one as its first argument."""

    @contextmanager
    def patch(_: LazyNetwork) -> Iterator[None]:
        own = code[name]
        code[name] = lambda *args, **kwargs: function(own, *args, **kwargs)
        try:
            yield
        finally:
            code[name] = own

    return patch


def _paired(*, neighbours: bool) -> _Rotate:
    """Reorders the rotated part of each head in Q and K alike, which changes only which elements RoPE pairs."""

    def rotate(own: _Rotate, queries: Tensor, keys: Tensor, cos: Tensor, *others: Any, **more: Any) -> Any:
        order, size = torch.arange(queries.shape[-1]), cos.shape[-1]
        order[:size] = order[:size].reshape((-1, 2) if neighbours else (2, -1)).T.flatten()
        return own(queries[..., order], keys[..., order], cos, *others, **more)

    return rotate


def _paired_across_the_head(own: _Rotate, queries: Tensor, keys: Tensor, cos: Tensor, *others: Any, **more: Any) -> Any:
    """Rotates the first elements of each half of a head, where only a part of the head rotates."""
    halves, size = torch.arange(queries.shape[-1]).reshape(2, -1), cos.shape[-1] // 2
    order = torch.cat([halves[:, :size].flatten(), halves[:, size:].flatten()])
    return own(queries[..., order], keys[..., order], cos, *others, **more)


def _queries_moved(distance: int) -> _Rotate:
    def rotate(own: _Rotate, queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor, **more: Any) -> Any:
        step = (each[..., 1:2, :] for each in (cos, distance * sin))
        queries, keys = own(queries, keys, cos, sin, **more)
        return own(queries, keys, *step, **more)[0], keys

    return rotate


# Each has its cause, its claim, its function, and for another pairing, whether that is the one of neighbours.
_ROTATIONS: tuple[tuple[str, str, _Rotate, bool | None], ...] = (
    (
        "rope_pairing",
        "Its RoPE pairs neighbours, where the source's pairs a head's halves.",
        _paired(neighbours=True),
        True,
    ),
    ("rope_pairing", "Its RoPE pairs the elements of Q and K in another way.", _paired(neighbours=False), False),
    (
        "rope_pairing",
        "Q and K are permuted over the whole head, of which only a part rotates.",
        _paired_across_the_head,
        None,
    ),
    ("rotary_dim", "It applies no RoPE here.", lambda _, queries, keys, *__, **___: (queries, keys), None),
    ("position_offset", "It puts each query one position too late.", _queries_moved(1), None),
    ("position_offset", "It puts each query one position too early.", _queries_moved(-1), None),
)
