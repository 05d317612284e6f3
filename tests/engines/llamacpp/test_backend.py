"""llama.cpp as it is really run. Faults are planted in the requests that it is sent."""

import numpy as np
import pytest

from logitproof import api
from logitproof.evidence.resolve import resolve
from logitproof.evidence.settings import settings_for
from tests.tiny import places, write_checkpoint


def test_a_cache_that_is_lost_between_calls_is_found_by_default(converted, ids_file, intercept):
    def forget(worker, name, numbers, entries):
        if name == "decode" and entries[0, 1]:
            worker.forget()

    intercept(forget)
    (found,) = api.verify(converted(), prompts=ids_file).findings
    assert (found.cause, found.tap, found.position) == ("cache_state", "blk.0.context", 12)
    assert "split across calls" in found.detail


def test_a_fault_that_needs_two_sequences_is_found_by_default(converted, ids_file, intercept):
    def swap(worker, name, numbers, entries):
        if name == "decode" and entries[0, 1] and entries[-1, 2]:
            entries[:, 0] = np.roll(entries[:, 0], len(entries) // 2)

    intercept(swap)
    result = api.verify(converted(), prompts=ids_file)
    assert (result.verdict, "beside another sequence" in result.findings[0].detail) == ("fail", True)


def keep_the_earlier_rows(worker, name, numbers, entries):
    """Makes llama.cpp keep a call's first rows in place of those of its outputs."""
    if name == "decode":
        worker.outputs, entries[:, 3] = np.flatnonzero(entries[:, 3]).tolist(), np.sort(entries[:, 3])[::-1]
    return ([worker.outputs.index(row) for row in numbers], entries) if name == "logits" else None


def test_rows_that_are_dropped_wrongly_are_found_at_the_first_step_without_them(converted, ids_file, intercept):
    intercept(keep_the_earlier_rows)
    (found,) = api.verify(converted("q4_0"), prompts=ids_file).findings
    assert (found.blame, found.tap, found.position) == ("engine", "blk.1.resid_mid", 3)
    assert "only a few tokens" in found.detail


@pytest.mark.slow
def test_transformers_as_the_reference_also_finds_rows_that_are_dropped_wrongly(
    checkpoint, converted, ids_file, intercept
):
    intercept(keep_the_earlier_rows)
    (found,) = api.verify(converted("q4_0"), source=checkpoint, reference="transformers", prompts=ids_file).findings
    assert (found.blame, "only a few tokens" in found.detail) == ("engine", True)


@pytest.fixture(scope="module")
def wide_heads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    api.convert(write_checkpoint(folder / "m", head_dim=64), folder / "m.gguf")
    return folder / "m.gguf"


def verified(path, **backend):
    """Verifies with settings of the engine that only Hydra reaches."""
    settings = settings_for("verify", {"path": path, "engine": "llamacpp"})
    settings = settings.model_copy(update={"backend": settings.backend.model_copy(update=backend)})
    return settings.check.run(resolve(settings))


@pytest.mark.slow
@pytest.mark.parametrize("cache_type", ["f32", "f16", "q8_0", "q4_0"])
def test_each_cache_passes_with_a_context_shift(wide_heads, cache_type):
    result = verified(wide_heads, cache_type=cache_type, context_shift=True)
    assert (result.verdict, "after a context shift" in str(result.summary)) == ("pass", True)
    assert (f"The {cache_type} KV cache" in str(result.summary)) == cache_type.startswith("q")


def test_the_pinned_build_crashes_when_it_shifts_a_bfloat16_cache(wide_heads):
    assert verified(wide_heads, cache_type="bf16").verdict == "pass"
    (found,) = verified(wide_heads, cache_type="bf16", context_shift=True).findings
    assert "after a context shift', llama.cpp crashed" in found.detail


@pytest.mark.slow
def test_a_shift_by_the_wrong_distance_is_found(wide_heads, intercept):
    intercept(lambda worker, name, x, payload: ((x[0] - 1, x[1] + 1), payload) if name == "shift" else None)
    result = verified(wide_heads, context_shift=True)
    assert places(result)[0][::2] == ("engine", "blk.0.context")
