import shutil

import numpy as np
import pytest

from logitproof import api
from logitproof.contract.pairs.prediction_blocks import add_prediction_block
from logitproof.formats.gguf_reader import read_gguf
from tests.tiny import assigned, rewrite_gguf


@pytest.fixture(scope="module")
def predicting(tmp_path_factory, family_checkpoint):
    """A checkpoint with a block that predicts further tokens, its conversion, and that block's prefix there."""
    source = shutil.copytree(family_checkpoint("glm4_moe"), tmp_path_factory.mktemp("predicting") / "m")
    add_prediction_block(source)
    api.convert(source, path := source.with_suffix(".gguf"), type="f32")
    return source, path, f"blk.{api.open_model(path).layers}."


@pytest.fixture
def verified(tmp_path, predicting, ids_file):
    def verify(tensors, source=predicting[0]):
        path = rewrite_gguf(predicting[1], tmp_path / "m.gguf", tensors=tensors)
        return api.verify(path, source=source, engine="none", prompts=ids_file)

    return verify


def causes(result):
    return [each.cause for each in result.findings]


@pytest.mark.slow
@pytest.mark.parametrize("side", [0, 1], ids=["checkpoint", "parent"])
def test_a_lost_tensor_is_found_and_hides_no_other(predicting, verified, side):
    block = predicting[2]
    damaged = {f"{block}nextn.enorm.weight": None, f"{block}attn_v.weight": assigned(np.s_[:2], 0)}
    assert sorted(causes(verified(damaged, predicting[side]))) == ["tensor_corrupt", "tensor_missing"]


def test_a_block_of_zeros_is_a_lost_block(predicting, verified):
    names = [name for name in read_gguf(predicting[1]).tensors if name.startswith(predicting[2])]
    assert causes(verified(dict.fromkeys(names, np.zeros_like))) == ["tensor_missing"]


@pytest.mark.slow
def test_the_blocks_own_head_may_be_left_out_only_if_it_is_the_models(tmp_path, predicting, verified):
    head, own = f"{predicting[2]}nextn.shared_head_head.weight", read_gguf(predicting[1]).tensors["output.weight"]
    assert causes(verified({head: None})) == ["tensor_missing"]
    parent = rewrite_gguf(predicting[1], tmp_path / "parent.gguf", tensors={head: own.rows()})
    assert verified({head: None}, parent).verdict == "pass"


def test_a_block_that_the_source_lacks_prevents_a_pass(verified, family_checkpoint):
    result = verified({}, family_checkpoint("glm4_moe"))
    assert "blocks that predict further tokens" in result.as_dict()["inconclusive_because"]


@pytest.mark.slow
def test_an_incomplete_parent_is_compared_by_name(tmp_path, predicting, verified):
    lost = {f"{predicting[2]}nextn.enorm.weight": None}
    parent = rewrite_gguf(predicting[1], tmp_path / "parent.gguf", tensors=lost)
    assert "tensor_scaled" in causes(verified(lost | {f"{predicting[2]}attn_v.weight": lambda x: 2 * x}, parent))


@pytest.mark.slow
def test_a_family_without_a_reference_has_its_block_compared(monkeypatch, predicting, verified, family_checkpoint):
    monkeypatch.setattr("logitproof.model.model.FAMILIES", [])
    doubt, block = "blocks that predict further tokens", predicting[2]
    assert doubt not in str(verified({}).not_checked)
    assert causes(verified({f"{block}ffn_up_exps.weight": assigned(np.s_[1, :2], 0)})) == ["tensor_corrupt"]
    assert doubt in str(verified({f"{block}nextn.eh_proj.weight": np.flipud}).not_checked)
    assert causes(verified({f"{block}nextn.eh_proj.weight": np.flip})) == ["unknown"]
    assert causes(verified({f"{block}nextn.enorm.weight": None})) == ["tensor_missing"]
