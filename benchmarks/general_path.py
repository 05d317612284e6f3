"""Plants eight faults in each of SmolLM2-135M, GPT-2 and Pythia-160M as Q4_K_M, and verifies them against transformers.

python -m benchmarks.general_path [FOLDER]

Each sound file must pass, and the faults must be found and named as often as `planted_faults` asks. FOLDER keeps the
converted files for the next run.
"""

import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.record import Benchmark, run
from logitproof import api
from logitproof.contract.planting import in_files
from logitproof.contract.planting.cases import Case, Planting, case_of
from logitproof.contract.planting.draft import Draft
from logitproof.contract.planting.trials import scored_on_general_path
from logitproof.contract.verifying import verified_on_general_path
from logitproof.engines.llamacpp.quantizer import Quantizer
from logitproof.evidence.resolve import resolve_name
from logitproof.formats.gguf_writer import PendingTensor, typed, write_gguf
from logitproof.model.model import NativeModel, open_model

TYPE, FAULTS = "q4_k_m", 8
MODELS = ("smollm2-135m", "openai-community/gpt2", "EleutherAI/pythia-160m")
# Each model gets the first eight that it can have.
PLANTERS = (
    *("another_epsilon", "another_base", "another_rotated_part", "a_tensor_scaled", "two_tensors_exchanged"),
    *("a_square_matrix_transposed", "some_rows_damaged", "one_added_or_lost", "no_mask", "biases_or_a_norm_dropped"),
)
PROMPT = (
    "The lighthouse keeper climbed the 112 steps every evening, trimmed the wick, and wrote the weather in a book. "
    "In March, a storm broke the gallery's glass, so he kept the flame alive with his own coat until morning."
)


def planted_drafts(exact: NativeModel, source: Path, scratch: Path) -> Iterator[Planting]:
    """Yields the control first."""
    random, path = Random(0), scratch / "planted.gguf"
    yield Planting(path, TYPE, Draft.of(exact, source, scratch, random))
    for name in PLANTERS:
        draft, (cause, plant) = Draft.of(exact, source, scratch, random), in_files.plants[name]
        if (block := plant(draft)) is not None:
            yield Planting(path, TYPE, draft, [name], {cause: block})


def write(planted: Planting, exact: NativeModel, sound: NativeModel) -> None:
    """Quantizes only the tensors that the fault changes, and copies the others from the sound file."""
    tensors = []
    with Quantizer() as quantizer:
        for name, values in planted.draft.tensors.items():
            stored, rows = sound.header.tensors[name], values.reshape(-1, values.shape[-1])
            if np.array_equal(rows.ravel(), exact.header.tensors[name].rows().ravel()):
                tensors.append(PendingTensor.copy_of(name, stored))
            else:
                (packed,) = quantizer.packed(rows, [stored.type], None)
                tensors.append(PendingTensor(name, stored.type, stored.shape, packed.copy))
    write_gguf(planted.path, {key: typed(value) for key, value in planted.draft.keys.items()}, tensors)


def converted(model: str, folder: Path, type_name: str) -> NativeModel:
    if not (path := folder / f"{Path(model).name}-{type_name}.gguf").exists():
        api.convert(model, path, type=type_name)
    return open_model(path)


def cases_of(model: str, folder: Path, scratch: Path) -> Iterator[Case]:
    exact, sound, source = converted(model, folder, "f32"), converted(model, folder, TYPE), resolve_name(model).model
    for planted in islice(planted_drafts(exact, source.path, scratch), 1 + FAULTS):
        write(planted, exact, sound)
        result = verified_on_general_path(planted.path, source.path, PROMPT)
        case = case_of(model, planted, "transformers", result, "file")
        print(model, case.planter or "no fault", case.verdict, case.found, file=sys.stderr)
        yield case


def measure(benchmark: Benchmark) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if len(sys.argv) > 1 else scratch)
        result = scored_on_general_path([case for model in MODELS for case in cases_of(model, folder, Path(scratch))])
    benchmark.gate(" ".join(result.summary), result.verdict == "pass")
    for key, unit in (("found_rate", "share"), ("named_rate", "share"), ("false_alarms", "files")):
        benchmark.sample(key, result.metrics[f"{TYPE}.{key}"], unit)


if __name__ == "__main__":
    run(measure)
