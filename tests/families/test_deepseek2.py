from random import Random

import pytest

from logitproof import api
from logitproof.contract.planting.checkpoints import write_checkpoint
from logitproof.contract.planting.configs import random_config
from logitproof.errors import VariantError
from logitproof.model.model import open_model
from tests.headlines import verdicts
from tests.tiny import edit_json, keys_of, rewrite_gguf

BOTH_PASS = "engine: pass; file: pass"


def written(folder, model_type="deepseek_v3", **changes):
    return write_checkpoint(folder, random_config(model_type, Random(0)) | changes, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("scales", [{}, {"mscale": 1.0, "mscale_all_dim": 0.7}, {"mscale": 1.0, "mscale_all_dim": 1.0}])
def test_each_kind_of_yarn_converts_to_keys_that_llama_cpp_computes_rightly(tmp_path, ids_file, scales):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 24}
    api.convert(source := written(tmp_path / "m", rope_parameters=yarn | scales), tmp_path / "m.gguf")
    assert api.verify(tmp_path / "m.gguf", source=source, prompts=ids_file).headline.startswith(BOTH_PASS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "config", "key", "wrong", "cause"),
    [
        ("deepseek_v3", {"rms_norm_eps": 1e-4}, "attention.layer_norm_rms_epsilon", 0.01, "norm_epsilon"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, "expert_weights_scale", 16.0, "router"),
    ],
)
def test_a_limit_of_llama_cpp_does_not_hide_the_files_fault_of_the_same_cause(
    tmp_path, ids_file, model_type, config, key, wrong, cause
):
    api.convert(source := written(tmp_path / "m", model_type, n_group=3, topk_group=2), tmp_path / "own.gguf")
    edit_json(source / "config.json", **config)
    groups = {"deepseek2.expert_group_count": 3, "deepseek2.expert_group_used_count": 2}
    path = rewrite_gguf(tmp_path / "own.gguf", tmp_path / "m.gguf", groups | {f"deepseek2.{key}": wrong})
    of_file, of_engine = api.verify(path, source=source, engine="none", prompts=ids_file).findings
    assert [(each.blame, each.cause) for each in (of_file, of_engine)] == [("file", cause), ("engine", cause)]
    mended = rewrite_gguf(path, tmp_path / "mended.gguf", keys_of(of_file.remedy))
    assert verdicts(api.verify(mended, source=source, engine="none", prompts=ids_file)) == "engine: fail; file: pass"


@pytest.mark.slow
def test_yarn_without_its_type_is_one_fault_and_llama_cpp_scales_linearly(tmp_path, ids_file):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 24}
    source = written(tmp_path / "m", rope_parameters=yarn | {"mscale": 1.0, "mscale_all_dim": 1.0})
    api.convert(source, tmp_path / "own.gguf")
    path = rewrite_gguf(tmp_path / "own.gguf", tmp_path / "m.gguf", {"deepseek2.rope.scaling.type": None})
    result = api.verify(path, source=source, prompts=ids_file)
    (found,) = result.findings
    assert (result.as_dict()["legs"], found.cause) == ({"engine": "pass", "file": "fail"}, "rope_scaling")
    assert (keys_of(found.remedy), "attention scale" in found.detail) == ({"deepseek2.rope.scaling.type": "yarn"}, True)


def test_a_model_without_experts_is_a_variant_and_not_malformed(tmp_path):
    api.convert(source := written(tmp_path / "m"), tmp_path / "own.gguf")
    with pytest.raises(VariantError):
        open_model(rewrite_gguf(tmp_path / "own.gguf", tmp_path / "m.gguf", {"deepseek2.expert_count": 0}))
    edit_json(source / "config.json", n_routed_experts=None)
    with pytest.raises(VariantError):
        open_model(source)
