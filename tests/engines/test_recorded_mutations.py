"""Whatever is done to a trace, `verify` gives a verdict or one of our own errors, and no warning."""

import os
from functools import cache

import numpy as np
import pytest

from logitproof import api
from logitproof.errors import InputError
from logitproof.formats.traces import read_trace, write_trace
from tests.tiny import write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]
# The later seeds make the search try faults that do not fit the shapes, or that need an earlier block's cache.
SEEDS = sorted({*range(int(os.environ.get("MUTATION_SEEDS", "8"))), 21, 23, 44, 56})


@pytest.fixture(scope="module")
def traced(tmp_path_factory, family_checkpoint):
    @cache
    def trace(model_type):
        folder, token_ids = tmp_path_factory.mktemp("traced"), list(range(5, 13))
        prompts = write_jsonl(folder / "p.jsonl", {"token_ids": token_ids})
        api.trace(model := family_checkpoint(model_type), folder / "t.npz", prompts=prompts)
        return model, token_ids, {name: each.read() for name, each in read_trace(folder / "t.npz").entries.items()}

    return trace


def with_value(values, value, random):
    changed = values.astype(np.float64 if abs(value) > 1e39 else np.float32)
    changed.flat[random.choice(np.flatnonzero(np.isfinite(values)))] = value
    return changed


def mutated(values, random):
    ways = [
        lambda: with_value(values, random.choice([3e38, -3e38, 1e30, 1e19, 1e300, np.inf, -np.inf, np.nan]), random),
        lambda: values * np.float32(random.choice([1.5, -1, 1e-30, 1e18, 1e30])),
        lambda: np.zeros_like(values),
        lambda: random.permutation(values.ravel()).reshape(values.shape),
        lambda: values.astype(random.choice(["float16", "int32", "bool", ">f4", "complex64"])),
        lambda: [values.T, values[:-1], values[..., :-1], values[None], values.ravel(), values[:0]][random.integers(6)],
    ]
    with np.errstate(all="ignore"):
        return ways[random.choice(len(ways), p=[0.3, 0.25, 0.1, 0.1, 0.1, 0.15])]()


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("seed", SEEDS)
def test_changed_values_and_shapes(tmp_path, traced, model_type, seed):
    (model, token_ids, taps), random = traced(model_type), np.random.default_rng(seed)
    share = random.choice([0.15, 0.5, 1])
    kept = {name: values for name, values in taps.items() if random.random() < share or name == "logits"}
    name = random.choice(list(kept))
    write_trace(tmp_path / "t.npz", token_ids, kept | {name: (changed := mutated(kept[name], random))})
    try:
        verdict = api.verify(model, engine=tmp_path / "t.npz").verdict
    except InputError as refusal:
        # Floats in the right shape are what an engine computed, however wrong, so they must get a verdict.
        assert changed.dtype.kind != "f" or changed.shape != kept[name].shape, refusal
        assert name in str(refusal)
    else:
        is_same = np.array_equal(changed.ravel(), kept[name].ravel())
        assert verdict == ("pass" if is_same else "fail") or changed.dtype == np.float16, name


@pytest.mark.parametrize(("model_type", "tap", "factor"), [("qwen3_moe", "gate", 1.5), ("llama", "resid_post", 1e30)])
def test_a_scaled_expert_gate_and_a_huge_value_are_findings(tmp_path, traced, model_type, tap, factor):
    model, token_ids, taps = traced(model_type)
    name = next(name for name in taps if name.endswith(f".{tap}") and (tap != "gate" or f"{name[:-4]}router" in taps))
    kept = {name: values for name, values in taps.items() if name.endswith("resid_post")}
    write_trace(tmp_path / "t.npz", token_ids, kept | {name: taps[name] * np.float32(factor)})
    assert api.verify(model, engine=tmp_path / "t.npz").findings[0].tap == name


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_each_damaged_byte_of_the_container(tmp_path, suffix):
    write_trace(path := tmp_path / f"t{suffix}", [1, 2], {"logits": np.ones((2, 2), np.float32)}, chunks="1,1")
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for at in range(len(whole)):
        for damage in (1, 0x40, random.integers(1, 256)):
            path.write_bytes(whole[:at] + bytes([whole[at] ^ damage]) + whole[at + 1 :])
            try:
                [each.read() for each in read_trace(path).entries.values()]
            except InputError:
                refused += 1
    assert refused > len(whole)
