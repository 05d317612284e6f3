"""Sorts a checkpoint's tensors into the file's blocks, and stacks those that it keeps apart for each expert."""

import re
from collections import defaultdict
from dataclasses import replace

import gguf

from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.formats.stored import JoinedTensor, StoredTensor, is_decodable
from logitproof.graph.taps import layer_of
from logitproof.model.checkpoint import text_model_name
from logitproof.model.model import ModelFiles
from logitproof.verify.file.weights.learned.blocks import IN_BLOCK, Block, place_blocks
from logitproof.verify.file.weights.learned.lines import squeezed
from logitproof.verify.file.weights.learned.recipe import SourcePool

ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_NUMBERED = re.compile(r"(.*(?:\.|shard_|expert_))(\d+)(\..+)")
_HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\.weight|(head|output|model\.output)\.weight")


class Sources:
    """A stack counts as one tensor here, under its members' name with a star for their number."""

    def __init__(self, source: ModelFiles, file: ModelFiles) -> None:
        self.stored = {
            name: replace(tensor, shape=tensor.shape or (1,))
            for name, tensor in read_checkpoint_tensors(source.path).items()
        }
        self.members: dict[str, tuple[str, ...]] = {}
        """These are the checkpoint's own names for the parts of each tensor."""
        self.tensors: dict[str, StoredTensor] = {}
        self._stack({name: each for name, each in self.stored.items() if each.nbytes and is_decodable(each.type)})
        self.blocks = place_blocks(self.tensors, source, file)
        in_blocks = {tensor.name for pool in self.blocks.values() for tensor in pool.values()}
        self.outside = {name: tensor for name, tensor in self.tensors.items() if name not in in_blocks}
        self.head = next((name for name in self.outside if _HEAD.fullmatch(name)), None)
        self.expected_names = _expected_names(self.tensors, file)
        """The gguf package expects these names in the file. It knows only some, and a converter may overrule it."""
        self.hints = {name: each for name, each in self.expected_names.items() if each in file.header.tensors}

    def pool(self, block: Block | None) -> SourcePool:
        """Returns the source's tensors for a block of the file, or those outside all blocks."""
        return self.outside if block is None else self.blocks.get(block, {})

    def _stack(self, tensors: dict[str, StoredTensor]) -> None:
        numbered: dict[str, dict[int, str]] = defaultdict(dict)
        for name in tensors:
            parts, block = _NUMBERED.fullmatch(name), IN_BLOCK.fullmatch(name)
            if parts and not (block and block.start(2) == parts.start(2)):
                numbered[f"{parts[1]}*{parts[3]}"][int(parts[2])] = name
        for name, by_number in numbered.items():
            names = tuple(by_number[number] for number in sorted(by_number))
            if stack := _stacked(name, [tensors[each] for each in names]):
                self.tensors[name], self.members[name] = stack, names
        stacked = {member for names in self.members.values() for member in names}
        for name in [name for name in tensors if name not in stacked]:
            self.tensors[name], self.members[name] = tensors[name], (name,)


def _stacked(name: str, parts: list[StoredTensor]) -> StoredTensor | None:
    first, is_sharded = parts[0], "shard_*" in name
    # Other numbered tensors in a block are its sublayers.
    if not (is_sharded or "expert" in name or not IN_BLOCK.fullmatch(name)):
        return None
    if len({(each.type, each.shape[is_sharded:]) for each in parts}) > 1:
        return None
    shape = (len(parts), *squeezed(first.shape))
    if is_sharded:
        shape = (sum(each.row_count for each in parts), first.shape[-1])
    shards = tuple(each if is_sharded else replace(each, shape=shape[1:]) for each in parts)
    nbytes = sum(each.nbytes for each in parts)
    return JoinedTensor(name, first.type, shape, first.path, first.offset, nbytes, first.converted_from, shards=shards)


def _expected_names(tensors: SourcePool, file: ModelFiles) -> dict[str, str]:
    architecture = ARCHITECTURES.get(file.header.architecture)
    if architecture is None or architecture not in gguf.MODEL_TENSORS:
        return {}
    blocks = 1 + max((layer_of(name) or 0 for name in file.header.tensors), default=0)
    known, hints = gguf.get_tensor_name_map(architecture, blocks), {}
    for name in tensors:
        plain = text_model_name(name).replace(".*.", ".")
        spellings = (plain, plain.partition(".")[2], f"model.{plain}")
        if guesses := [guess for each in spellings if (guess := known.get_name(each, (".weight", ".bias")))]:
            hints[name] = max(guesses, key=file.header.tensors.__contains__)
    return hints
