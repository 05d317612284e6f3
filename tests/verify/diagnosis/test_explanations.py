import numpy as np
import pytest
import torch
import transformers

from logitproof import api
from logitproof.contract.planting.narrow_engines import as_bfloat16
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.graph.taps import role_of
from logitproof.model.model import open_model
from logitproof.verify.diagnosis.catalogue import usual_faults
from logitproof.verify.diagnosis.search import Search
from tests.tiny import CONFIG, TOKEN_IDS, write_checkpoint
from tests.traces import BLOCKS, bench_of, saved


@pytest.mark.parametrize(("base", "causes"), [(50_000.0, []), (43_000.0, ["rope_base"]), (49_000.0, ["rope_base"])])
def test_a_fault_within_the_noise_is_found_if_it_explains_the_engine_far_better(tmp_path, checkpoint, base, causes):
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    config.rope_parameters["rope_theta"] = base
    trace = TransformersBackend(open_model(checkpoint), config).trace(TOKEN_IDS)
    taps = {tap: values for tap, values in trace.items() if role_of(tap) == "resid_post"}
    np.savez(tmp_path / "t.npz", token_ids=TOKEN_IDS, precision="bfloat16", **taps)
    result = api.verify(checkpoint, engine=tmp_path / "t.npz")
    assert result.metrics["engine.worst_share_of_limit"] < 1
    assert [found.cause for found in result.findings] == causes


def with_three_faults_of_attention(checkpoint):
    bench = bench_of(checkpoint)
    bench.config.rope_parameters["rope_theta"] = 2000.0
    for layer in range(2):
        bench.module(layer, "q", parent=True).scaling *= 0.6
        bench.module(layer, "attn_norm").weight += 1
    return bench


@pytest.mark.slow
def test_three_faults_in_one_span_are_each_told_once(tmp_path, checkpoint):
    trace = saved(tmp_path, with_three_faults_of_attention(checkpoint).engine.trace(TOKEN_IDS), ["attn_out", *BLOCKS])
    findings = api.verify(checkpoint, engine=trace).findings
    assert sorted(found.cause for found in findings) == ["attention_scale", "norm_offset", "rope_base"]
    assert [found.detail.count("The engine") for found in findings] == [1, 1, 1]


def test_a_fault_that_is_named_later_is_carried_into_an_earlier_search(tmp_path, monkeypatch, checkpoint):
    bench = bench_of(checkpoint)
    bench.config.rope_parameters["rope_theta"] = 2000.0
    for role in ("attn_norm", "ffn_norm"):
        bench.module(0, role).weight += 1
    trace = saved(tmp_path, bench.engine.trace(TOKEN_IDS), ["attn_out", "resid_mid", "ffn_out", *BLOCKS])
    # A search that may try one fault only cannot explain attention by itself.
    monkeypatch.setattr(Search, "in_catalogue", lambda self, _: self.among(usual_faults(self.symptom), ()))
    findings = api.verify(checkpoint, engine=trace).findings
    assert {(found.cause, found.tap) for found in findings} == {
        ("norm_offset", "blk.0.attn_out"),
        ("rope_base", "blk.0.attn_out"),
    }


@pytest.mark.slow
def test_faults_do_not_pass_as_the_noise_of_a_declared_4_bit_cache(tmp_path, checkpoint):
    bench = bench_of(checkpoint)
    bench.config.rope_parameters["rope_theta"] = 25_000.0
    for layer in range(2):
        bench.module(layer, "q", parent=True).scaling *= 0.9
    result = api.verify(checkpoint, engine=saved(tmp_path, bench.engine.trace(TOKEN_IDS), cache_type="q4_0"))
    assert result.metrics["engine.worst_share_of_limit"] < 1
    assert result.findings
    assert {found.cause for found in result.findings} <= {"attention_scale", "rope_base"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [4, 7])
def test_a_near_tie_that_rounding_has_tipped_is_not_taken_for_a_fault(tmp_path, family_checkpoint, seed):
    as_bfloat16(bench := bench_of(source := family_checkpoint("qwen3_5_moe_text")))
    token_ids = np.random.default_rng(seed).integers(3, 300, 12).tolist()
    trace = saved(tmp_path, bench.engine.trace(token_ids), ["logits"], token_ids, precision="bfloat16")
    assert api.verify(source, engine=trace).findings == []


@pytest.mark.slow
def test_a_fault_that_begins_after_the_screened_tokens_is_found_with_the_others(tmp_path, checkpoint):
    # Llama and Mistral have the same tensors, and only Mistral has a window.
    config = transformers.MistralConfig(**CONFIG | {"rope_theta": 2000.0, "sliding_window": 40})
    engine = transformers.MistralForCausalLM.from_pretrained(checkpoint, config=config).float()
    token_ids = (TOKEN_IDS * 3)[:59]
    trace = saved(tmp_path, {"logits": engine(torch.tensor([token_ids])).logits.detach()}, token_ids=token_ids)
    findings = api.verify(checkpoint, engine=trace).findings
    assert sorted(found.cause for found in findings) == ["rope_base", "sliding_window"]


@pytest.mark.slow
def test_an_engine_that_knows_only_some_biases_and_does_not_reorder_them(tmp_path):
    bench = bench_of(source := write_checkpoint(tmp_path / "source", attention_bias=True, mlp_bias=True))
    for layer in range(2):
        for role in ("attn_out", "gate", "up", "ffn_out"):
            bench.module(layer, role).bias.zero_()
        for bias in (bench.module(layer, role).bias for role in "qk"):
            bias.copy_(bias.view(-1, 2, 8).transpose(1, 2).flatten())
    findings = api.verify(source, engine=saved(tmp_path, bench.engine.trace(TOKEN_IDS))).findings
    assert sorted(found.cause for found in findings) == ["rope_pairing", "tensor_missing"]
    assert "the bias of Q or K in another order" in str(findings)
