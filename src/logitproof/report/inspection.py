"""An Inspection as plain text."""

import reprlib

import numpy as np
from gguf import GGUFValue, GGUFValueType

from logitproof.model.vocabulary import TEMPLATE_KEY
from logitproof.publish.inspection import Inspection
from logitproof.report.printable import printable, table

_brief = reprlib.Repr()
_brief.maxlist, _brief.maxstring = 4, 60


def render_inspection(inspection: Inspection) -> str:
    file = inspection.file
    shards = f" in {len(file.paths)} shards" if len(file.paths) > 1 else ""
    declared = f", of type {file.file_type}" if file.file_type else ""
    summary = [
        f"{file.paths[0].name}: valid GGUF, version {file.version}{shards}{declared}",
        f"{len(file.tensors)} tensors, {inspection.parameters:,} parameters, {len(file.fields)} keys",
        f"Cannot be run: {inspection.obstacle}" if inspection.obstacle else "Can be run.",
        *(f"llama.cpp does not load it: {each.problem}" for each in inspection.departures if each.is_fatal),
    ]
    if stops := ", ".join(f"{_brief.repr(text)} ({token})" for token, text in inspection.stop_tokens.items()):
        summary.append(f"llama.cpp stops generating at {stops}.")
    if TEMPLATE_KEY in file.fields:
        summary.append("It has a chat template, which --template prints whole.")
    sections: list[list[tuple[str, ...]]] = [
        [("key", "value"), *((key, _shown(field)) for key, field in file.fields.items())],
        [
            ("tensor", "type", "shape", "bytes"),
            *(
                (tensor.name, tensor.type_on_disk, " x ".join(map(str, tensor.shape)), f"{tensor.nbytes:,}")
                for tensor in file.tensors.values()
            ),
        ],
        [("type", "bytes"), *((name, f"{size:,}") for name, size in inspection.bytes_by_type.items())],
    ]
    return "\n\n".join(["\n".join(map(printable, summary)), *(table(rows) for rows in sections if len(rows) > 1)])


def _shown(field: GGUFValue) -> str:
    if field.type == GGUFValueType.FLOAT32:
        return str(np.float32(field.value))
    return _brief.repr(field.value) + (f" ({len(field.value):,})" if field.type == GGUFValueType.ARRAY else "")
