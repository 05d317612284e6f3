import shutil
import tracemalloc
from random import Random

import pytest

from logitproof import api
from logitproof.contract.planting.checkpoints import write_checkpoint
from logitproof.contract.planting.configs import random_config
from logitproof.engines.probes import spread_ids
from tests import tiny
from tests.headlines import verdicts
from tests.tiny import edit_json, places, rewrite_gguf, warned, write_jsonl


@pytest.fixture
def with_window(tmp_path, family_checkpoint):
    def convert(model_type, window):
        source = shutil.copytree(family_checkpoint(model_type), tmp_path / "m")
        sizes = {"max_position_embeddings": 8192, "original_max_position_embeddings": 8192}
        edit_json(source / "config.json", sliding_window=window, rope_parameters={"rope_theta": 1e4}, **sizes)
        api.convert(source, tmp_path / "m.gguf", type="q8_0")
        return tmp_path / "m.gguf"

    return convert


@pytest.mark.slow
def test_an_ignored_window_of_1024_is_found_with_the_built_in_probes(with_window):
    (found,) = api.verify(with_window("phi3", 1024)).findings
    assert (found.blame, found.cause, found.position) == ("engine", "sliding_window", 1024)


@pytest.mark.slow
def test_a_window_beyond_the_longest_prompt_is_named_in_the_verdicts_line(with_window):
    result = api.verify(path := with_window("phi3", 1024), max_tokens=600)
    assert verdicts(result) == "engine: pass; file: not checked; not reached: the sliding window of 1,024 tokens"
    assert "--max-tokens 1040 would reach it" in str(result.not_checked)
    assert places(api.verify(path, max_tokens=1040))[0][1] == "sliding_window"


@pytest.mark.slow
def test_a_late_start_reaches_the_growth_of_the_attention_scale(tmp_path, ids_file):
    config = random_config("ministral3", Random(0)) | {"max_position_embeddings": 65536}
    config["rope_parameters"] |= {"original_max_position_embeddings": 16384}
    api.convert(write_checkpoint(tmp_path / "m", config, seed=0), path := tmp_path / "m.gguf")
    result = api.verify(path, prompts=ids_file)
    assert (verdicts(result), "from position 16,384 on" in str(result.summary)) == (
        "engine: pass; file: not checked",
        True,
    )
    assert "not reached: the scaling of queries" in api.verify(path, engine="torch", prompts=ids_file).headline


@pytest.mark.slow
def test_a_long_prompt_takes_less_memory_than_its_scores_or_its_logits(tmp_path):
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 8, "num_hidden_layers": 1}
    source = tiny.write_checkpoint(
        tmp_path / "m", tokenizer=False, vocab_size=60_000, max_position_embeddings=4096, **sizes
    )
    api.convert(source, tmp_path / "m.gguf")
    prompts = write_jsonl(tmp_path / "p.jsonl", {"token_ids": spread_ids(60_000, 3000)})
    tracemalloc.start()
    result = api.verify(tmp_path / "m.gguf", source=source, prompts=prompts, max_tokens=3000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.verdict, "logits of a long prompt" in str(result.not_checked)) == ("pass", True)
    assert peak < 4 * 3000 * min(16 * 3000, 60_000)


def test_a_harmless_window_does_not_excuse_a_wrong_base(tmp_path, ids_file):
    source = tiny.write_checkpoint(tmp_path / "m", model_type="mistral", sliding_window=48)
    api.convert(source, tmp_path / "own.gguf")
    path = rewrite_gguf(tmp_path / "own.gguf", tmp_path / "m.gguf", {"llama.rope.freq_base": 100.0})
    result = api.verify(path, source=source, prompts=ids_file)
    assert (places(result), warned(result)) == ([("file", "rope_base", "blk.0.q_rope")], [("engine", "sliding_window")])


def test_a_difference_that_no_finding_explains_is_inconclusive(verify_changed, monkeypatch):
    monkeypatch.setattr("logitproof.verify.file.leg.setting_faults", lambda *_: [])
    assert verify_changed({"llama.rope.freq_base": 100.0}).verdict == "inconclusive"


def test_lost_scaling_is_no_pass_in_a_family_without_a_reference(tmp_path, granite, ids_file):
    source = shutil.copytree(granite[0], tmp_path / "m")
    slow = {**tiny.LLAMA3_ROPE, "factor": 1.001, "original_max_position_embeddings": 2**17}
    edit_json(source / "config.json", rope_scaling=slow)
    result = api.verify(granite[1], source=source, prompts=ids_file)
    (found,) = result.findings
    assert (found.blame, found.cause, "scales RoPE by llama3" in found.detail) == ("file", "rope_scaling", True)
