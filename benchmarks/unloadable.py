"""Removes or retypes each key and each kind of tensor of some pairs, and judges the files that llama.cpp refuses.

python -m benchmarks.unloadable FOLDER [SEED]

FOLDER holds pairs, as `python -m logitproof.contract.pairs` writes them. It exits 1 if any count is not as it must be.
"""

import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random
from unittest.mock import patch

import gguf
import numpy as np
from gguf import GGUFValue, GGUFValueType
from pydantic import TypeAdapter

from logitproof.engines.llamacpp.trial import try_in_process
from logitproof.engines.registry import BackendSettings
from logitproof.errors import InputError
from logitproof.formats.conf import read_conf
from logitproof.formats.gguf_reader import ARCHITECTURE, read_gguf, read_shard
from logitproof.formats.gguf_writer import PendingTensor, write_gguf
from logitproof.formats.stored import StoredTensor
from logitproof.model.opening import open_subject
from logitproof.publish.repair.repair import repair
from logitproof.publish.settings import RepairSettings
from logitproof.verify.settings import VerifySettings
from logitproof.verify.verify import verify

WAYS = ("with the engine", "with --engine none", "with no llama.cpp")
_NUMPY_TYPES = {"I32": np.int32, "F64": np.float64}


@dataclass(frozen=True)
class Mutation:
    """One change to a pair's GGUF. With no `retyped`, the key or the tensor is removed."""

    pair: Path
    name: str
    retyped: GGUFValue | str | None = None

    def __str__(self) -> str:
        kind = self.retyped
        if isinstance(kind, GGUFValue):
            kind = (kind.sub_type or kind.type).name
        return f"{self.pair.stem}: {self.name} {f'as {kind}' if kind else 'removed'}"

    def write(self, path: Path) -> Path:
        file = read_gguf(self.pair)
        fields = {key: field for key, field in file.fields.items() if key != self.name}
        tensors = {name: PendingTensor.copy_of(name, each) for name, each in file.tensors.items() if name != self.name}
        if isinstance(self.retyped, GGUFValue):
            fields[self.name] = self.retyped
        elif self.retyped:
            tensors[self.name] = _stored_as(file.tensors[self.name], self.retyped)
        write_gguf(path, fields, list(tensors.values()))
        return path


def mutations(pair: Path, seed: int) -> Iterator[Mutation]:
    """The seed chooses each new type, and the block whose tensor stands for its kind."""
    file, random = read_gguf(pair), Random(f"{seed} {pair.stem}")
    for key, field in file.fields.items():
        yield from (Mutation(pair, key), Mutation(pair, key, _other_type(field, random)))
    names = random.sample(list(file.tensors), len(file.tensors))
    for name in sorted({re.sub(r"\d+", "", name, count=1): name for name in names}.values()):
        tensor = file.tensors[name]
        types = ["F16", "BF16", "F64", "I32"] if tensor.type == "F32" else ["F32"]
        if tensor.type == "F32" and tensor.shape[-1] % 32 == 0:
            types.append("Q8_0")
        yield from (Mutation(pair, name), Mutation(pair, name, random.choice(types)))


def outcomes(mutation: Mutation, folder: Path) -> dict[str, str]:
    """Returns nothing if the pinned llama.cpp runs the file. Otherwise it returns each verdict, and what repair did."""
    path, source = mutation.write(folder / "mutated.gguf"), mutation.pair.with_suffix("")
    if _runs(path):
        return {}
    with _short_prompts(folder):
        found = {WAYS[0]: _verdict(path, source, "llamacpp"), WAYS[1]: _verdict(path, source, "none")}
        with without_llamacpp():
            found[WAYS[2]] = _verdict(path, source, "none")
        settings = RepairSettings.model_validate(read_conf("check", "repair") | {"out": str(folder / "repaired.gguf")})
        try:
            repair(open_subject("", path, source, "malformed"), settings)
        except InputError:
            return found | {"repair": "refused"}
    return found | {"repair": "loads" if _runs(folder / "repaired.gguf") else "does not load"}


def is_right(mutation: Mutation, found: dict[str, str]) -> bool:
    """A file that names no architecture is no model, so `repair` refuses it as every command does."""
    is_repaired = found.get("repair", "loads") == ("refused" if mutation.name == ARCHITECTURE else "loads")
    return is_repaired and "pass" not in found.values()


@contextmanager
def without_llamacpp() -> Iterator[None]:
    """Hides the pinned extra, and the programs on the PATH."""
    imported = sys.modules.get("llama_cpp")
    sys.modules["llama_cpp"] = None  # type: ignore[assignment]
    try:
        with patch.dict(os.environ, PATH=os.devnull):
            yield
    finally:
        del sys.modules["llama_cpp"]
        sys.modules.update({"llama_cpp": imported} if imported else {})


def _other_type(field: GGUFValue, random: Random) -> GGUFValue:
    kinds = {
        int: [(GGUFValueType.INT32, int), (GGUFValueType.UINT64, int), (GGUFValueType.FLOAT32, float)],
        float: [(GGUFValueType.FLOAT64, float), (GGUFValueType.STRING, str)],
        bool: [(GGUFValueType.UINT8, int), (GGUFValueType.UINT32, int)],
        str: [(GGUFValueType.UINT32, len)],
    }
    is_array = field.type == GGUFValueType.ARRAY
    choices = kinds[type(field.value[0] if is_array else field.value)]
    kind, cast = random.choice([each for each in choices if each[0] != (field.sub_type or field.type)])
    if is_array:
        return GGUFValue([cast(each) for each in field.value], GGUFValueType.ARRAY, kind)
    return GGUFValue(cast(field.value), kind)


def _stored_as(tensor: StoredTensor, type_name: str) -> PendingTensor:
    if type_name in _NUMPY_TYPES:
        with np.errstate(invalid="ignore"):
            data = tensor.rows().astype(_NUMPY_TYPES[type_name])
    else:
        data = gguf.quantize(tensor.rows(), gguf.GGMLQuantizationType[type_name])
    return PendingTensor(tensor.name, type_name, tensor.shape, data.copy)


def _runs(path: Path) -> bool:
    return try_in_process(read_shard(path), None).refusal is None


def _verdict(path: Path, source: Path, engine: str) -> str:
    backend: BackendSettings = TypeAdapter(BackendSettings).validate_python(read_conf("backend", engine))
    with suppress(InputError):
        subject = open_subject("", path, source, "malformed")
        settings = read_conf("check", "verify") | {"prompts": str(path.with_name("prompts.jsonl"))}
        result = verify(subject, backend, VerifySettings.model_validate(settings))
        # A limit of llama.cpp fails some pairs whatever their file, so the file's own leg must not pass either.
        return str(result.details["legs"]["file"])
    return "refused"


@contextmanager
def _short_prompts(folder: Path) -> Iterator[None]:
    """Makes `verify` and `repair` run three token ids, and start no llama-server, because more only takes time here."""
    (prompts := folder / "prompts.jsonl").write_text('{"token_ids": [5, 6, 7]}')

    def changed(group: str, name: str) -> dict[str, object]:
        return read_conf(group, name) | ({"prompts": str(prompts)} if name == "verify" else {})

    with patch("logitproof.publish.repair.repair.read_conf", changed), patch.dict(os.environ, PATH=os.devnull):
        yield


def main(folder: Path, seed: int) -> int:
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for pair in sorted(folder.glob("*.gguf")):
            for mutation in mutations(pair, seed):
                found = outcomes(mutation, Path(scratch))
                counts.update(["files", *(f"{way}: {outcome}" for way, outcome in found.items())])
                counts["that llama.cpp refuses"] += bool(found)
                if found and not is_right(mutation, found):
                    counts["wrong"] += 1
                    print(mutation, found, flush=True)
    print("\n".join(f"{count:6,} {what}" for what, count in sorted(counts.items())))
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0))
