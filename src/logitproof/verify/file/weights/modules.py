"""Compares the modules that sentence-transformers applies after the model, such as a Dense layer, with the file."""

from itertools import zip_longest
from pathlib import Path

import gguf

from logitproof.formats.gguf_reader import GGUFFile
from logitproof.formats.remote import remote_file
from logitproof.formats.safetensors_reader import SINGLE_FILE, read_safetensors
from logitproof.formats.stored import StoredTensor, is_decodable
from logitproof.graph.weights import Weight
from logitproof.model.model import ModelFiles
from logitproof.model.modules import MODULE_CONFIG, further_modules, modules_folder
from logitproof.model.tokenizer import optional_json
from logitproof.results.findings import Differences, finding
from logitproof.verify.file.weights.learned.sources import ARCHITECTURES
from logitproof.verify.file.weights.pairing import order_of_rounded
from logitproof.verify.file.weights.relations import Partners, explain
from logitproof.verify.file.weights.rounding import WeightPair, compare_weight

_PLACES = {gguf.MODEL_TENSOR.DENSE_2_OUT: "dense_2", gguf.MODEL_TENSOR.DENSE_3_OUT: "dense_3"}
_CONVERT_AGAIN = "Convert again with llama.cpp's converter, and give it --sentence-transformers-dense-modules."


def compare_modules(source: ModelFiles, file: ModelFiles) -> Differences:
    """Compares a checkpoint's modules. A GGUF as the source has all its tensors compared by name instead."""
    differences = Differences()
    if source.gguf:
        return differences
    modules = further_modules(source.path)
    for module in modules:
        if module.kind != "Dense":
            differences.inconclusive(f"The source's {module.kind} module, which no GGUF holds and we cannot read.")
    folders = [modules_folder(source.path) / each.path for each in modules if each.kind == "Dense"]
    for folder, place in zip_longest(folders, _PLACES.values()):
        if folder:
            differences.add(_compare_dense(folder, place, file.header))
        elif f"{place}.weight" in file.header.tensors:
            differences.fail(finding("file", "unknown", f"The file has {place}.weight, and the source no such module."))
    return differences


def _compare_dense(folder: Path, place: str | None, file: GGUFFile) -> Differences:
    differences, config = Differences(), optional_json(folder / MODULE_CONFIG)
    # These are the defaults of sentence-transformers.
    activation, has_bias = str(config.get("activation_function", "Tanh")).rpartition(".")[2], config.get("bias", True)
    in_caller = f"No GGUF can change this. Apply the module {folder.name} to each embedding in the caller."
    if f"{place}.weight" not in file.tensors:
        detail = f"The source sends each embedding through the Dense module {folder.name}, and the file lacks it."
        if activation == "Identity" and place in _places_in(file):
            differences.fail(finding("file", "tensor_missing", detail, remedy=_CONVERT_AGAIN))
        else:
            detail += f" llama.cpp has no such layer for the {file.architecture} architecture."
            differences.fail(finding("engine", "tensor_missing", detail, remedy=in_caller))
            differences.inconclusive(f"The weights of the module {folder.name}, which the file does not hold.")
        return differences
    if activation != "Identity":
        detail = f"The module {folder.name} ends with {activation}, and llama.cpp applies no function there."
        differences.fail(finding("engine", "activation", detail, remedy="Apply it to each embedding in the caller."))
    wanted = {each.name: each for each in read_safetensors(path)} if (path := folder / SINGLE_FILE).is_file() else {}
    for part in ("weight", "bias") if has_bias else ("weight",):
        if original := wanted.pop(f"linear.{part}", None):
            differences.add(_compare_tensor(original, f"{place}.{part}", file))
        else:
            differences.inconclusive(f"The {part} of the module {folder.name}: it is not in a {SINGLE_FILE}.")
    extra = None if has_bias else file.tensors.get(f"{place}.bias")
    if extra and (not is_decodable(extra.type) or extra.rows().any()):
        differences.fail(finding("file", "unknown", f"The file has {extra.name}, and the source's module no bias."))
    if wanted:
        differences.inconclusive(f"The tensor {min(wanted)} of the module {folder.name}, which no GGUF holds.")
    return differences


def _compare_tensor(original: StoredTensor, name: str, file: GGUFFile) -> Differences:
    differences, stored = Differences(), file.tensors.get(name)
    if stored is None:
        differences.fail(finding("file", "tensor_missing", f"The file lacks {name}.", remedy=_CONVERT_AGAIN))
    elif stored.shape != original.shape:
        detail = f"{name} has the shape {stored.shape}, and the source's {original.shape}."
        differences.fail(finding("file", "metadata", detail, remedy=_CONVERT_AGAIN))
    elif remote_file(stored.path) or remote_file(original.path):
        differences.inconclusive(f"The values of {name}, which were not downloaded.")
    elif not (is_decodable(stored.type) and is_decodable(original.type)):
        differences.inconclusive(f"{name}, whose type cannot be decoded.")
    else:
        pair = WeightPair(name, Weight(original), Weight(stored), file.has_importance_matrix)
        match = compare_weight(pair)
        if match.comparison.within_limit:
            differences.add(order_of_rounded([match]))
            differences.summary.append(f"{name} matches the source's Dense module within rounding.")
        else:
            cause, evidence = explain(pair, match, Partners({}), [])
            differences.fail(finding("file", cause, f"{name}: {evidence}", remedy=_CONVERT_AGAIN))
    return differences


def _places_in(file: GGUFFile) -> list[str]:
    """Returns the names of the Dense layers that llama.cpp's converter can write for the file's architecture."""
    kind = ARCHITECTURES.get(file.architecture)
    return [name for tensor, name in _PLACES.items() if kind and tensor in gguf.MODEL_TENSORS.get(kind, ())]
