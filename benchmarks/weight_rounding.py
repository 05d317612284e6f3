"""Measures the honest rounding error of every quantized type, and prints its profile for conf/tolerance/weights.yaml.

The quantizer is ggml's own, with and without an importance matrix. The samples are rows of two SmolLM2 models
with their real activations, and seeded matrices with lighter and heavier tails than those.
"""

import ctypes
from collections.abc import Iterator

import numpy as np

from benchmarks.record import Benchmark, run
from logitproof.engines.llamacpp.library import ggml
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import load_probes
from logitproof.evidence.resolve import resolve_name
from logitproof.formats.decoding import decode
from logitproof.formats.stored import Array
from logitproof.formats.tensor_types import TYPE_BY_NAME, block_size
from logitproof.graph.operators import Linear
from logitproof.results.difference import measure
from logitproof.verify.file.weights.rounding import block_errors, gain_error, gain_variance

TYPES = (
    "Q8_0 Q5_1 Q5_0 Q4_1 Q4_0 IQ4_NL MXFP4 NVFP4 Q6_K Q5_K Q4_K Q3_K Q2_K "
    "IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S TQ2_0 TQ1_0 Q2_0 Q1_0"
)
MARGIN, LEAST_MARGIN = 1.5, 1.2
SCALE_ROUNDING = 2**-10
ROWS = 48
# Matrices that meet massive activations are rounded worst, so that many are taken whole.
SKEWED = 3
FAULT_LADDER = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1.0, 1.4)

Sample = tuple[Array, Array | None]
"""Rows, and the importance of each column."""

ggml.ggml_quantize_requires_imatrix.restype = ctypes.c_bool


def rounded(rows: Array, importance: Array | None, type_name: str) -> Array:
    kind = TYPE_BY_NAME[type_name]
    raw = np.empty((len(rows), rows.shape[1] // kind.block * kind.block_bytes), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    ggml.ggml_quantize_chunk(kind.number, rows.ctypes.data, raw.ctypes.data, 0, *rows.shape, weights)
    return decode(raw, type_name)


def real_samples(name: str, random: np.random.Generator) -> Iterator[Sample]:
    model = resolve_name(name).model
    token_ids = list(load_probes(None, model, None, 256).token_ids.values())[-1]
    inputs = {tap: model.graph[tap].inputs[0] for tap in model.graph.ops(Linear)}
    products = list(inputs)
    trace = NumpyBackend(model).trace(token_ids, set(inputs.values()))
    importance = {tap: np.square(trace[inputs[tap]]).mean(axis=0) for tap in products}
    by_skew = sorted(products, key=lambda tap: np.median(importance[tap]) / importance[tap].max())
    for rank, tap in enumerate(by_skew):
        weight = model.weights.lazy[tap]
        columns = weight.shape[1] // 256 * 256
        rows = weight.rows() if rank < SKEWED else weight.rows(random.choice(weight.shape[0], ROWS, replace=False))
        yield np.ascontiguousarray(rows[:, :columns]), importance[tap][:columns].copy()


def generated_samples(width: int, random: np.random.Generator) -> Iterator[Sample]:
    """Short rows, whose error varies most."""
    shape = (2**18 // width, width)
    spikes = np.where(random.random(shape) < 0.02, 20, 1)
    for rows in (
        random.standard_normal(shape),
        random.uniform(-1, 1, shape),
        random.standard_t(3, shape),
        random.standard_normal(shape) * spikes,
    ):
        yield (0.02 * rows).astype(np.float32), random.lognormal(0, 1.5, shape[1]).astype(np.float32)
    massive = np.where(np.arange(width) % 64 == 5, 1e6, 1).astype(np.float32)
    yield (0.02 * random.standard_t(3, shape)).astype(np.float32), massive


def errors(rows: Array, found: Array, type_name: str, underflow: float) -> tuple[Array, Array, float, float]:
    meter, slack = measure(rows, found), underflow * np.sqrt(rows.shape[1])
    by_row = np.maximum(meter.row_errors - slack, 0) / meter.row_norms
    gain = gain_error(meter, gain_variance(rows, found, meter.gain), slack)
    blocks = block_errors(rows, found, type_name, underflow)
    return blocks.max(axis=1), by_row, float(np.median(blocks.mean(axis=1))), gain


def underflow_of(type_name: str, gaussian: Sample) -> float:
    """The RMS error of blocks so small that their scale, a narrow float, has lost its precision."""
    worst = 0.0
    usual = None
    for scale in 2.0 ** -np.arange(-4, 24):
        rows = gaussian[0][:64] * np.float32(scale)
        found = rounded(rows, gaussian[1], type_name)
        error = np.sqrt(np.square(found - rows, dtype=np.float64).reshape(-1, block_size(type_name)).mean(axis=1))
        usual = usual or error.max() / scale
        worst = max(worst, error.max() - 1.25 * usual * scale)
    return worst


def noise_floor(type_name: str, samples: list[Sample], underflow: float) -> Array:
    """The worst block, row, typical block and gain."""
    measured = [errors(sample[0], rounded(*sample, type_name), type_name, underflow) for sample in samples]
    return np.array([max(np.max(each[index]) for each in measured) for index in range(4)])


def profile(type_name: str, floor: Array, underflow: float, gaussian: Sample) -> str:
    block, row, typical, gain = floor
    # A zeroed row errs by 1, so the limit stays below that wherever a fair margin remains.
    row_limit = min(MARGIN * row, 0.95) if LEAST_MARGIN * row < 0.95 else MARGIN * row
    rows, importance = gaussian
    noise = np.random.default_rng(1).normal(0, rows.std(), rows.shape)

    def caught_in_every_row(damaged: Array) -> bool:
        found = rounded(damaged.astype(np.float32), importance, type_name)
        blocks, by_row, *_ = errors(rows, found, type_name, underflow)
        return bool(((blocks > MARGIN * block) | (by_row > row_limit)).all())

    def turned(size: float) -> Array:
        """Moved by `size` of their length and no longer than before; 1.4 makes them unrelated."""
        kept = 1 - size**2 / 2
        return kept * rows + np.sqrt(1 - kept**2) * noise

    caught = (size for size in FAULT_LADDER if caught_in_every_row(turned(size)))
    smallest = next(caught, "null") if caught_in_every_row(0 * rows) else "null"
    return (
        f"  {{block_limit: {MARGIN * block:.2g}, row_limit: {row_limit:.2g}, "
        f"typical_limit: {MARGIN * typical:.2g}, gain_limit: {MARGIN * gain + SCALE_ROUNDING:.2g}, "
        f"underflow: {underflow:.1e},\n"
        f"   noise_floor: {{block: {block:.2g}, row: {row:.2g}, typical: {typical:.2g}, gain: {gain:.1e}}}, "
        f"smallest_fault: {smallest}}}"
    )


def note_floor(benchmark: Benchmark, name: str, floor: Array) -> None:
    for measure_name, value in zip(("block", "row", "typical", "gain"), floor, strict=True):
        benchmark.sample(f"{name}.{measure_name}", value, "relative error")
    benchmark.gate(f"{name} decodes to finite values", np.isfinite(floor).all())


def measure_types(benchmark: Benchmark) -> None:
    random = np.random.default_rng(0)
    real = [list(real_samples(name, random)) for name in ("smollm2-135m", "smollm2-360m-instruct")]
    for type_name in TYPES.split():
        # The lattice types quantize a hundred times more slowly.
        stride = 20 if type_name.startswith(("IQ1", "IQ2", "IQ3")) else 1
        share = [sample for samples in real for sample in samples[:SKEWED] + samples[SKEWED::stride]]
        weighted = [*generated_samples(max(64, block_size(type_name)), random), *share]
        underflow = 2 * underflow_of(type_name, weighted[0])
        plain_floor = np.zeros(4)
        if not ggml.ggml_quantize_requires_imatrix(TYPE_BY_NAME[type_name].number):
            plain = [(rows, None) for rows, _ in weighted]
            plain_floor = noise_floor(type_name, plain, underflow)
            note_floor(benchmark, type_name, plain_floor)
            print(f"{type_name}:\n{profile(type_name, plain_floor, underflow, plain[0])}")
        # An importance matrix need not cover every tensor of a file.
        floor = np.maximum(plain_floor, noise_floor(type_name, weighted, underflow))
        if (floor > plain_floor).any():
            note_floor(benchmark, f"{type_name}.importance", floor)
            print(f"{type_name}+importance:\n{profile(type_name, floor, underflow, weighted[0])}", flush=True)


if __name__ == "__main__":
    run(measure_types, model="smollm2-135m")
