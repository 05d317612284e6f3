"""A large model is read once and its products are judged by projections, with the same result."""

import weakref
from collections import Counter

import numpy as np
import pytest

from logitproof import api
from logitproof.engines import recording
from logitproof.engines.llamacpp.backend import LlamaCppBackend
from logitproof.engines.llamacpp.runner import Runner
from logitproof.formats.gguf_reader import read_gguf
from logitproof.formats.thresholds import tolerance_file
from logitproof.graph import weights
from logitproof.graph.operators import Product
from logitproof.model.model import open_model
from logitproof.verify.engine.leg import EngineLeg
from logitproof.verify.file.passes import ReferencePasses
from tests.tiny import TOKEN_IDS, assigned, places, rewrite_gguf, write_checkpoint, write_jsonl

# This holds one block of the small model, and not all of it.
ROOM = 200_000


def both_ways(monkeypatch, file, **options):
    one_by_one = api.verify(file, **options)
    monkeypatch.setattr(weights, "KEPT_BYTES", ROOM)
    return one_by_one, api.verify(file, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "tensors", "has_source"),
    [
        ({}, {}, True),
        ({}, {}, False),
        ({"llama.rope.freq_base": 100.0}, {}, True),
        ({}, {"blk.1.ffn_norm.weight": assigned(0, np.nan)}, True),
    ],
)
def test_nothing_is_judged_differently(tmp_path, monkeypatch, checkpoint, converted, keys, tensors, has_source):
    file = rewrite_gguf(converted("q4_0"), tmp_path / "file.gguf", keys, tensors)
    small, large = both_ways(monkeypatch, file, source=checkpoint if has_source else None)
    not_checked = [each for each in large.not_checked if not each.startswith("The run without taps of some")]
    assert (large.headline, places(large), not_checked) == (small.headline, places(small), small.not_checked)
    # Projections only estimate an error that is far below its limit.
    shares = [each.metrics.pop("engine.worst_share_of_limit") for each in (large, small)]
    assert shares[0] == pytest.approx(shares[1], rel=1)
    assert large.metrics == pytest.approx(small.metrics, rel=0.05, abs=1e-6, nan_ok=True)
    assert Counter((x.prompt, x.tap) for x in large.comparisons) == Counter(
        (x.prompt, x.tap) for x in small.comparisons
    )


@pytest.mark.slow
def test_an_engines_fault_is_found_either_way(tmp_path, monkeypatch, converted):
    other = rewrite_gguf(converted(), tmp_path / "other.gguf", {"llama.rope.freq_base": 1000.0})
    start = LlamaCppBackend.__init__

    def on_the_other_file(self, model, *arguments):
        start(self, model, *arguments)
        self.runner.file = read_gguf(other)

    monkeypatch.setattr(LlamaCppBackend, "__init__", on_the_other_file)
    small, large = both_ways(monkeypatch, converted())
    assert places(large) == places(small) == [("engine", "rope_base", "blk.0.q_rope")]


def test_each_matrix_is_decoded_once(tmp_path, monkeypatch):
    api.convert(source := write_checkpoint(tmp_path / "m"), file := tmp_path / "m.gguf", type="q4_0")
    monkeypatch.setattr(weights, "KEPT_BYTES", ROOM)
    rows, reads = weights.Weight.rows, Counter()
    monkeypatch.setattr(weights.Weight, "rows", lambda self, *at: reads.update([self.stored.name]) or rows(self, *at))
    assert api.verify(file, source=source).verdict == "pass"
    assert (reads["blk.1.ffn_up.weight"], reads["model.layers.1.mlp.up_proj.weight"]) == (1, 1)
    reads.clear()
    assert api.verify(file).verdict == "pass"
    assert reads["blk.1.ffn_up.weight"] == 1


def test_the_files_logits_are_out_of_memory_while_the_engine_runs(monkeypatch, checkpoint, converted, ids_file):
    run_file, run_engine, logits, held = ReferencePasses.run, EngineLeg.run, [], []

    def on_the_file(*arguments):
        outputs = run_file(*arguments)
        logits.extend(weakref.ref(each.taps["logits"]) for each in outputs.values())
        return outputs

    def on_the_engine(*arguments):
        held.extend(each() is not None for each in logits)
        return run_engine(*arguments)

    monkeypatch.setattr(weights, "KEPT_BYTES", ROOM)
    monkeypatch.setattr(ReferencePasses, "run", on_the_file)
    monkeypatch.setattr(EngineLeg, "run", on_the_engine)
    result = api.verify(converted("q8_0"), source=checkpoint, prompts=ids_file)
    assert (result.verdict, set(held), result.metrics["engine.mean_kl"] > 0) == ("pass", {False}, True)


@pytest.mark.parametrize(("factor", "cause"), [(np.nan, "nonfinite"), (np.inf, "nonfinite"), (0, "tensor_corrupt")])
def test_a_damaged_matrix_is_found_without_a_source(tmp_path, monkeypatch, converted, ids_file, factor, cause):
    file = rewrite_gguf(converted(), tmp_path / "m.gguf", None, {"blk.1.ffn_up.weight": lambda values: values * factor})
    monkeypatch.setattr(weights, "KEPT_BYTES", ROOM)
    result = api.verify(file, engine="numpy", prompts=ids_file)
    assert (cause, "blk.1.up") in [(each.cause, each.tap) for each in (*result.findings, *result.warnings)]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixtral", "gemma2", "deepseek2", "gpt_oss"])
def test_each_kind_of_product_is_shared_and_projected(tmp_path, monkeypatch, family_checkpoint, ids_file, family):
    source = family_checkpoint(family.replace("deepseek2", "deepseek_v2"))
    api.convert(source, file := tmp_path / "m.gguf", type="q8_0")
    small = api.verify(file, source=source, prompts=ids_file)
    monkeypatch.setattr(weights, "KEPT_BYTES", 0)
    large, products = api.verify(file, source=source, prompts=ids_file), open_model(file).graph.ops(Product)
    assert (large.headline, places(large)) == (small.headline, places(small))
    assert large.metrics["file.mean_kl"] == pytest.approx(small.metrics["file.mean_kl"], rel=0.01)
    assert {each.projected for each in large.comparisons if each.kind == "step" and each.tap in products} == {True}


def test_a_kl_takes_the_openings_and_the_engine_is_judged_on_all(tmp_path, monkeypatch, checkpoint, converted):
    def measured(*prompts):
        file = write_jsonl(tmp_path / "p.jsonl", *({"token_ids": ids} for ids in prompts))
        return api.verify(converted("q8_0"), source=checkpoint, prompts=file)

    prompts = [TOKEN_IDS[:4], TOKEN_IDS * 2, TOKEN_IDS[::-1] * 2, TOKEN_IDS[1:]]
    exact = measured(prompts[0], prompts[1][:32], prompts[2][:32])
    monkeypatch.setattr(weights, "KEPT_BYTES", ROOM)
    for key, value in {"kl_multiplications": 0, "least_kl_tokens": 60}.items():
        monkeypatch.setitem(tolerance_file("thresholds")["file"], key, value)
    cut = measured(*prompts)
    assert cut.verdict == "pass"
    assert cut.metrics["file.mean_kl"] == pytest.approx(exact.metrics["file.mean_kl"], rel=1e-3)
    assert [len(curve) for curve in cut.curves["engine.kl"].values()] == [4, 32, 32]
    assert [len(cut.curves["engine.share_of_limit"][f"line {number}"]) for number in (1, 2, 3, 4)] == [4, 48, 48, 23]


@pytest.mark.parametrize(("moved", "lengths"), [(0, [20, 5]), (1e-6, [20, 24, 5])])
def test_a_large_model_runs_without_taps_at_each_size_or_after_any_change(
    tmp_path, monkeypatch, converted, moved, lengths
):
    trace, untapped = LlamaCppBackend.trace, []

    def counted(self, token_ids, taps):
        untapped.append(len(token_ids))
        return {"logits": trace(self, token_ids, taps)["logits"] * np.float32(1 + moved)}

    monkeypatch.setattr(LlamaCppBackend, "trace", counted)
    monkeypatch.setattr(weights, "KEPT_BYTES", ROOM)
    prompts = write_jsonl(tmp_path / "p.jsonl", *({"token_ids": TOKEN_IDS[:count]} for count in (20, 24, 5)))
    assert api.verify(converted(), prompts=prompts).verdict == "pass"
    assert untapped == lengths


@pytest.mark.parametrize("is_split", [False, True])
def test_logits_that_come_in_slabs_are_judged_at_every_position(monkeypatch, converted, ids_file, is_split):
    vocabulary, whole = open_model(converted()).graph.vocab_size, api.verify(converted(), prompts=ids_file)
    for module in ("engines.feeds", "engines.recording", "verify.judges.spans"):
        monkeypatch.setattr(f"logitproof.{module}.SLAB_OF_LOGITS", 4 * vocabulary)
    monkeypatch.setattr("logitproof.engines.feeds._LEAST_ROWS", 4)
    if is_split:
        monkeypatch.setattr("logitproof.engines.feeds._MOST_LOGITS_OF_A_WHOLE_PROMPT", 0)
    sound = api.verify(converted(), prompts=ids_file)
    assert sound.verdict == "pass"
    assert sound.metrics["file.perplexity"] == pytest.approx(whole.metrics["file.perplexity"], rel=1e-4)
    assert sound.metrics["engine.max_logprob_error"] < 1e-4
    assert len(sound.curves["engine.kl"]["line 1"]) == 4
    slabs = [x.difference.shape[0] for x in sound.comparisons if (x.tap, x.prompt) == ("logits", "line 1")]
    assert slabs == [4] * 6
    assert sound.metrics["engine.untapped_logprob_gap"] == 0
    assert "blk.0.scores" in {each.tap for each in sound.comparisons}
    assert any(each.startswith("The attention scores") for each in sound.not_checked) == is_split

    read, rows_read = Runner.read_logits, []

    def spoil_one_logit(self, rows):
        logits = read(self, rows).copy()
        if 0 <= (row := 21 - len(rows_read)) < len(rows):
            logits[row, 7] += 0.01
        rows_read.extend(rows)
        return logits

    monkeypatch.setattr(Runner, "read_logits", spoil_one_logit)
    findings = api.verify(converted(), prompts=ids_file).findings
    assert {(each.tap, each.position) for each in findings} == {("logits", 21)}


def test_a_recording_holds_one_piece_at_a_time(monkeypatch, converted, ids_file):
    keep, sizes = recording.Recording._keep, []
    monkeypatch.setattr(
        recording.Recording, "_keep", lambda x, *tap: keep(x, *tap) or sizes.append(x._spool._file.tell())
    )
    whole, largest = api.verify(converted("q8_0"), prompts=ids_file), max(sizes)
    sizes.clear()
    monkeypatch.setattr(recording, "PIECE_VALUES", 1)
    pieces = api.verify(converted("q8_0"), prompts=ids_file)
    assert pieces.verdict == "pass"
    assert [(x.prompt, x.tap) for x in pieces.comparisons] == [(x.prompt, x.tap) for x in whole.comparisons]
    assert max(sizes) < largest / 2
