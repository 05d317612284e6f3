"""Gives each tensor of a PEFT adapter its place in the base, as PEFT's `merge_and_unload` does."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from logitproof.errors import InputError, UnsupportedError
from logitproof.formats.adapter_config import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    MERGE_IT,
    AdapterConfig,
    read_adapter_config,
)
from logitproof.formats.merged_tensors import Factor, MergedTensor, Update
from logitproof.formats.stored import FLOAT_TYPES, StoredTensor, slices

EMBEDDING_NAME = re.compile(r"(.*\.)?(embed_tokens|wte|embed_in|word_embeddings|tok_embeddings|embeddings)\.weight")
HEAD_NAME = re.compile(r"(.*\.)?(lm_head|embed_out)\.weight")
_HEADLESS = re.compile(r"(?<!Head)Model\b|MaskedLM|Classification")
_FACTOR = re.compile(r"(.+)\.lora_(?:[AB]\.weight|B\.bias|embedding_[AB])")
# A module's name in memory has other wrappers around it than in the checkpoint.
_WRAPPERS = re.compile(r"(?<![^.])(model|language_model|text_model|vision_model|transformer|gpt_neox|backbone|bert)\.")
_RENAMED = {".block_sparse_moe.": ".mlp.", "embed_out.": "lm_head."}
# These families keep their matrices in transformers' Conv1D, which has a column for each output.
_BY_COLUMN = ("gpt2", "openai-gpt", "imagegpt")
# The stacks of a layer of experts, in PEFT's order, with the names of their parts where each expert is stored apart.
_STACKS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
_ROWS_COMPARED_AT_ONCE = 1024


def adapted_config(folder: Path, tensors: Sequence[StoredTensor], base_config: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys of the base's config that the adapter changes, with their new values."""
    saved = {_plain_name(each.name): each for each in tensors}
    changes: dict[str, Any] = {}
    text = base_config["text_config"] if isinstance(base_config.get("text_config"), dict) else base_config
    sizes = {x.row_count for name, x in saved.items() if EMBEDDING_NAME.fullmatch(name) or HEAD_NAME.fullmatch(name)}
    if resized := sizes - {text.get("vocab_size")}:
        changes["vocab_size"] = max(resized)
    if _unties(read_adapter_config(folder)):
        changes["tie_word_embeddings"] = False
    return changes


def _unties(config: AdapterConfig) -> bool:
    """A module that is trained whole is a copy, so it no longer shares its matrix."""
    names = [f"{each}.weight" for each in config.modules_to_save]
    return any(EMBEDDING_NAME.fullmatch(x) or HEAD_NAME.fullmatch(x) for x in names) and not config.ensure_weight_tying


def _plain_name(name: str) -> str:
    return re.sub(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save)\.", "", name)


def _comparable(name: str) -> str:
    """Returns what a tensor's name in memory has in common with its name in the checkpoint."""
    name = _WRAPPERS.sub("", name)
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return name


class Merge:
    """Every tensor of the adapter is used, or else it is refused by name."""

    def __init__(
        self, folder: Path, own: Sequence[StoredTensor], base: Mapping[str, StoredTensor], base_config: dict[str, Any]
    ) -> None:
        self._path, self._config = folder / ADAPTER_WEIGHTS, read_adapter_config(folder)
        self._model_type, self._base = base_config.get("model_type"), dict(base)
        self._saved: dict[str, StoredTensor] = {}
        self._updates: dict[str, list[Update]] = defaultdict(list)
        self._embedding, self._head = (
            max(filter(kind.fullmatch, sorted(base)), key=lambda name: base[name].nbytes, default="")
            for kind in (EMBEDDING_NAME, HEAD_NAME)
        )
        self._stores_head = bool(self._head)
        if self._embedding and not self._head and not _HEADLESS.search(str(base_config.get("architectures"))):
            self._head = "lm_head.weight"
            self._base[self._head] = base[self._embedding]
        self._may_tie = not self._stores_head or base_config.get("tie_word_embeddings")
        self._by_comparable: dict[str, list[str]] = defaultdict(list)
        for name in self._base:
            self._by_comparable[_comparable(name)].append(name)
        self._place(own)

    @property
    def changes_tied_matrix(self) -> bool:
        """Says whether the merge adds to both the embedding and the head what was trained for one of them."""
        return any(name in self._updates for name in (self._embedding, self._head)) and self._is_tied

    @cached_property
    def _is_tied(self) -> bool:
        """transformers uses a stored head that differs from the embedding, whatever the config says."""
        is_asked = bool(self._embedding and self._head and self._may_tie) and not _unties(self._config)
        return is_asked and _are_equal(self._base[self._head], self._base[self._embedding])

    def tensors(self) -> dict[str, StoredTensor]:
        saved, updates, embedding, head = dict(self._saved), dict(self._updates), self._embedding, self._head
        has_head = self._stores_head
        if {embedding, head} & {*saved, *updates}:
            has_head = not self._is_tied
            if self._is_tied:
                if (copy := saved.pop(head, None)) and not _are_equal(copy, saved.setdefault(embedding, copy)):
                    raise self._refusal(copy, "differs from the embedding, with which the base shares it")
                updates[embedding] = [*updates.get(embedding, ()), *updates.pop(head, ())]
        tensors = {name: replace(each, name=name) for name, each in self._base.items() if name != head or has_head}
        for name in tensors.keys() & {*saved, *updates}:
            base, own = self._base[name], tuple(updates.get(name, ()))
            tensors[name] = MergedTensor.of(name, base, saved.get(name, base), own, self._path)
        ends = [name for name in (embedding, head) if name in tensors]
        if len({tensors[name].row_count - self._base[name].row_count for name in ends}) > 1:
            raise InputError(
                f"{self._path}: it does not resize the embedding and the output head alike; "
                "save the adapter again with save_embedding_layers=True"
            )
        return tensors

    def _place(self, own: Sequence[StoredTensor]) -> None:
        if not own:
            raise InputError(f"{self._path}: it holds no tensors, as happens when a sharded model is saved ungathered")
        factors: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for tensor in own:
            if tensor.type not in FLOAT_TYPES or not (tensor.shape and tensor.nbytes):
                raise self._refusal(tensor, f"has the type {tensor.type} and the shape {tensor.shape}")
            if found := _FACTOR.fullmatch(tensor.name):
                factors[found[1]][tensor.name.removeprefix(f"{found[1]}.")] = tensor
            # PEFT may also save the frozen original of a module that was trained whole.
            elif ".original_module." not in tensor.name:
                self._save(tensor)
        # PEFT wraps a module once for each of its parameters, so the first parameter has the longest name.
        wrapped: dict[str, list[dict[str, StoredTensor]]] = defaultdict(list)
        for name in sorted(factors, key=len, reverse=True):
            wrapped[_plain_name(f"{name}.").removesuffix(".")].append(factors[name])
        for module, layers in wrapped.items():
            stacks = [each for each in _STACKS if self._config.targets_parameter(f"{module}.{each}")]
            if stacks and module.endswith(".experts"):
                self._update_experts(module, stacks, layers)
                continue
            for each in layers:
                self._update_matrix(module, each)

    def _save(self, tensor: StoredTensor) -> None:
        name = self._in_base(_plain_name(tensor.name), tensor)
        shape = self._base[name].shape
        may_resize = name in (self._embedding, self._head) or name == self._head.replace(".weight", ".bias")
        if tensor.shape[may_resize:] != shape[may_resize:]:
            raise self._misfit(tensor, name, shape)
        if not _are_equal(tensor, self._saved.setdefault(name, tensor)):
            raise self._refusal(tensor, "is saved twice, with different values")

    def _update_matrix(self, module: str, factors: Mapping[str, StoredTensor]) -> None:
        factors, config, first = dict(factors), self._config, next(iter(factors.values()))
        name = self._in_base(f"{module}.weight", first)
        is_parameter = config.targets_parameter(f"{module}.weight")
        if not (is_parameter or config.targets_module(module) or (name == self._head and config.ensure_weight_tying)):
            raise self._refusal(first, f"belongs to a module that {ADAPTER_CONFIG} does not target")
        key, is_embedding = f"{module}.weight" if is_parameter else module, "lora_embedding_A" in factors
        if config.lora_bias and (bias := factors.pop("lora_B.bias", None)):
            self._add(self._in_base(f"{module}.bias", bias), Update(None, Factor(bias), config.scale(key)))
        right, left = self._pair(factors, first, config.rank(key))
        update = Update(Factor(left), Factor(right), config.scale(key))
        is_by_column = is_embedding or (self._model_type in _BY_COLUMN and name != self._head)
        self._add(name, update.transposed() if is_by_column else update)

    def _update_experts(self, module: str, stacks: list[str], layers: list[dict[str, StoredTensor]]) -> None:
        first = next(iter(layers[0].values()))
        # A config may name stacks that this family does not have.
        stacks = stacks[-len(layers) :] if len(stacks) < 3 else [each for each in stacks if each != "up_proj"]
        if len(stacks) != len(layers):
            raise self._refusal(first, f"does not fit the target_parameters of {ADAPTER_CONFIG}")
        planned = []
        for stack, factors in zip(stacks, layers, strict=True):
            parts, rank = self._expert_parts(module, stack, first), self._config.rank(f"{module}.{stack}")
            shapes = [self._base[name].shape for name in parts[0]]
            count = shapes[0][0] if len(shapes[0]) == 3 else len(parts)
            right, left = self._pair(factors, first, rank * count)
            update = Update(Factor(left), Factor(right), self._config.scale(f"{module}.{stack}"))
            planned.append((parts, update, count, (sum(each[-2] for each in shapes), shapes[0][-1])))
        # Only a matrix that is not square shows which way round this release of PEFT has the factors.
        turned = {update.shape != shape for _, update, _, shape in planned if shape[0] != shape[1]}
        if not turned and self._model_type == "gpt_oss":
            turned = {not self._base[planned[0][0][0][0]].by_row}
        if len(turned) != 1:
            raise self._refusal(first, "does not show by its shape which way round it updates the experts")
        for parts, update, count, shape in planned:
            for number, own in enumerate(_by_expert(update, count)):
                own = own.transposed() if True in turned else own
                if own.shape != shape:
                    raise self._misfit(update.right.stored, parts[0][0], shape)
                if len(parts) < count:
                    self._updates[parts[0][0]].append(replace(own, first_row=number * shape[0]))
                    continue
                for place, name in enumerate(parts[number]):
                    self._updates[name].append(_rows_of(own, place * (height := self._base[name].row_count), height))

    def _expert_parts(self, module: str, stack: str, tensor: StoredTensor) -> list[list[str]]:
        """Returns the base's names for each expert's matrices, or else for the one tensor that stacks them all."""
        for roles in _STACKS[stack]:
            parts: list[list[str]] = []
            while _comparable(f"{module}.{len(parts)}.{roles[0]}.weight") in self._by_comparable:
                parts.append([self._in_base(f"{module}.{len(parts)}.{role}.weight", tensor) for role in roles])
            if parts:
                return parts
        if len(self._base[name := self._in_base(f"{module}.{stack}", tensor)].shape) != 3:
            raise self._misfit(tensor, name, self._base[name].shape)
        return [[name]]

    def _pair(self, factors: Mapping[str, StoredTensor], first: StoredTensor, rank: int) -> list[StoredTensor]:
        """Returns the factors A and B."""
        if (kinds := sorted(factors)) not in (
            ["lora_A.weight", "lora_B.weight"],
            ["lora_embedding_A", "lora_embedding_B"],
        ):
            raise self._refusal(first, f"is not one of a pair of factors: its module has {', '.join(kinds)}")
        pair = [factors[kind] for kind in kinds]
        for tensor, axis in zip(pair, (0, 1), strict=True):
            if len(tensor.shape) != 2:
                raise self._refusal(tensor, "is not a matrix")
            if tensor.shape[axis] != rank:
                shapes = f"has the shape {tensor.shape}, but {ADAPTER_CONFIG} gives it the rank {rank}"
                raise InputError(f"{self._path}: tensor {tensor.name!r} {shapes}")
        return pair

    def _add(self, name: str, update: Update) -> None:
        shape = self._saved.get(name, self._base[name]).shape
        if update.shape != (shape if update.left else (1, *shape)):
            raise self._misfit(update.right.stored, name, shape)
        self._updates[name].append(update)

    def _in_base(self, name: str, tensor: StoredTensor) -> str:
        found = [name] if name in self._base else self._by_comparable.get(_comparable(name), [])
        if len(found) != 1:
            raise self._refusal(tensor, "has no place that we know in the base")
        return found[0]

    def _refusal(self, tensor: StoredTensor, problem: str) -> InputError:
        return UnsupportedError(
            f"{self._path}: tensor {tensor.name!r} {problem}; if PEFT loads this adapter, {MERGE_IT}"
        )

    def _misfit(self, tensor: StoredTensor, name: str, shape: tuple[int, ...]) -> InputError:
        return InputError(
            f"{self._path}: tensor {tensor.name!r} does not fit the base's {name}, whose shape is {shape}; "
            f"check base_model_name_or_path in {ADAPTER_CONFIG}"
        )


def _by_expert(update: Update, count: int) -> Iterator[Update]:
    """Each expert has consecutive rows of A, and the experts take turns in the columns of B."""
    assert update.left
    rank = update.right.shape[0] // count
    for number in range(count):
        left = replace(update.left, columns=range(number, rank * count, count))
        yield replace(update, left=left, right=replace(update.right, rows=range(number * rank, (number + 1) * rank)))


def _rows_of(update: Update, first: int, count: int) -> Update:
    assert update.left
    rows = range(first, first + count)
    left = replace(update.left, columns=rows) if update.left.transposed else replace(update.left, rows=rows)
    return replace(update, left=left)


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    parts = slices(first.row_count, _ROWS_COMPARED_AT_ONCE)
    return first is second or (
        first.shape == second.shape and all(np.array_equal(first.rows(rows), second.rows(rows)) for rows in parts)
    )
