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
from logitproof.verify.file.weights.learned.lines import squeezed
from logitproof.verify.file.weights.learned.recipe import Pool

ARCHITECTURES = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_IN_BLOCK = re.compile(r"(.*?)\.(\d+)\.(?!weight$|bias$)(.+)")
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
        self.file_blocks = 1 + max((layer_of(name) or 0 for name in file.header.tensors), default=0)
        self._blocks = self._find_blocks(source.extent.layers)
        # A few converters make several blocks of each of the source's.
        is_multiple = file.extent.layers % max(len(self._blocks), 1) == 0
        self.blocks_for_each = max(1, file.extent.layers // len(self._blocks)) if self._blocks and is_multiple else 1
        in_blocks = {tensor.name for pool in self._blocks.values() for tensor in pool.values()}
        self.outside = {name: tensor for name, tensor in self.tensors.items() if name not in in_blocks}
        self.head = next((name for name in self.outside if _HEAD.fullmatch(name)), None)
        self.hints = _hints(self.tensors, file, self.file_blocks)
        """The gguf package expects these names in the file. It knows only some, and a converter may overrule it."""

    def pool(self, block: int | None) -> Pool:
        """Returns the source's tensors for a block of the file, or those outside all blocks."""
        return self.outside if block is None else self._blocks.get(block // self.blocks_for_each, {})

    def _stack(self, tensors: dict[str, StoredTensor]) -> None:
        numbered: dict[str, dict[int, str]] = defaultdict(dict)
        for name in tensors:
            parts, block = _NUMBERED.fullmatch(name), _IN_BLOCK.fullmatch(name)
            if parts and not (block and block.start(2) == parts.start(2)):
                numbered[f"{parts[1]}*{parts[3]}"][int(parts[2])] = name
        for name, by_number in numbered.items():
            names = tuple(by_number[number] for number in sorted(by_number))
            if stack := _stacked(name, [tensors[each] for each in names]):
                self.tensors[name], self.members[name] = stack, names
        stacked = {member for names in self.members.values() for member in names}
        for name in [name for name in tensors if name not in stacked]:
            self.tensors[name], self.members[name] = tensors[name], (name,)

    def _find_blocks(self, layers: int) -> dict[int, dict[str, StoredTensor]]:
        """Finds the text model's blocks. Further lists of such blocks, which predict more tokens, follow them."""
        lists: dict[str, dict[int, dict[str, StoredTensor]]] = defaultdict(lambda: defaultdict(dict))
        for name, tensor in self.tensors.items():
            if parts := _IN_BLOCK.fullmatch(name):
                lists[parts[1]][int(parts[2])][parts[3]] = tensor

        def likeness(prefix: str) -> tuple[bool, bool, int]:
            nbytes = sum(tensor.nbytes for pool in lists[prefix].values() for tensor in pool.values())
            return not re.search("vis|audio|image", prefix), len(lists[prefix]) in (layers, self.file_blocks), nbytes

        blocks = dict(lists.pop(max(lists, key=likeness))) if lists else {}
        usual = {name for pool in blocks.values() for name in pool}
        for pool in (further[number] for further in lists.values() for number in sorted(further)):
            if len(blocks) < self.file_blocks and 2 * len(usual.intersection(pool)) > len(pool):
                blocks[max(blocks) + 1] = pool
        return blocks


def _stacked(name: str, parts: list[StoredTensor]) -> StoredTensor | None:
    first, is_sharded = parts[0], "shard_*" in name
    # Two numbered tensors are more often two layers in a row than a stack.
    if not (is_sharded or "expert" in name or len(parts) > 2):
        return None
    if len({(each.type, each.shape[is_sharded:]) for each in parts}) > 1:
        return None
    shape = (len(parts), *squeezed(first.shape))
    if is_sharded:
        shape = (sum(each.row_count for each in parts), first.shape[-1])
    shards = tuple(each if is_sharded else replace(each, shape=shape[1:]) for each in parts)
    nbytes = sum(each.nbytes for each in parts)
    return JoinedTensor(name, first.type, shape, first.path, first.offset, nbytes, first.converted_from, shards=shards)


def _hints(tensors: Pool, file: ModelFiles, blocks: int) -> dict[str, str]:
    architecture = ARCHITECTURES.get(file.header.architecture)
    if architecture is None or architecture not in gguf.MODEL_TENSORS:
        return {}
    known, hints = gguf.get_tensor_name_map(architecture, blocks), {}
    for name in tensors:
        plain = text_model_name(name).replace(".*.", ".")
        spellings = (plain, plain.partition(".")[2], f"model.{plain}")
        guesses = (known.get_name(spelling, (".weight", ".bias")) for spelling in spellings)
        if hint := next((guess for guess in guesses if guess in file.header.tensors), None):
            hints[name] = hint
    return hints
