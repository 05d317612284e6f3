import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from logitproof.engines.any_family import lazy_tensor
from logitproof.engines.any_family.network import LazyNetwork
from logitproof.engines.transformers_loading import load_checkpoint
from logitproof.errors import EngineError
from logitproof.graph.weight_cache import WeightCache
from logitproof.graph.weights import HeldWeight, Weight
from tests.tiny import TOKEN_IDS, quick_only


def staged_logits(network, token_ids=TOKEN_IDS):
    state = None
    for stage in network.stages:
        # Running a stage must leave the state as it was, so that it can be run again.
        network.run_stage(token_ids, stage, state)
        state = network.run_stage(token_ids, stage, state)
    return state.output.logits[0].numpy()


def whole_logits(folder):
    with torch.no_grad():
        return load_checkpoint(folder, "eager")(torch.tensor([TOKEN_IDS])).logits[0].numpy()


# These have experts that transformers stacks, keys that blocks share, and experts that it transposes.
@pytest.mark.parametrize("model_type", quick_only(["mixtral", "gemma4_text", "qwen3_vl_moe_text"], "mixtral"))
def test_block_by_block_it_gives_the_logits_of_transformers(family_checkpoint, model_type):
    folder = family_checkpoint(model_type)
    np.testing.assert_allclose(staged_logits(LazyNetwork(folder)), whole_logits(folder), atol=1e-5)


def test_a_matrix_that_fits_no_cache_is_multiplied_in_slabs(checkpoint, monkeypatch, either_product):
    monkeypatch.setattr(lazy_tensor, "_SLAB_ELEMENTS", 1000)
    monkeypatch.setattr(lazy_tensor, "_LEAST_BYTES_FOR_ONEDNN", 0)
    network = LazyNetwork(checkpoint)
    network.cache = WeightCache(0)
    np.testing.assert_allclose(staged_logits(network.changed()), whole_logits(checkpoint), atol=1e-4)


def test_a_stage_reads_its_own_block_and_only_the_chosen_experts(family_checkpoint, monkeypatch):
    read, rows = [], Weight.rows
    monkeypatch.setattr(Weight, "rows", lambda self, *args: read.append(self.stored.name) or rows(self, *args))
    network = LazyNetwork(family_checkpoint("mixtral"))
    state = network.run_stage([5], 0)
    read.clear()
    network.run_stage([5], 1, state)
    assert {name.split(".")[2] for name in read if ".layers." in name} == {"1"}
    assert len({name.split(".")[5] for name in read if ".experts." in name}) == network.config.num_experts_per_tok


def test_given_weights_stand_in_for_the_checkpoints(checkpoint):
    own = (network := LazyNetwork(checkpoint)).tensors["model.norm.weight"]
    doubled = network.changed(weights={"model.norm.weight": HeldWeight(own.stored, held=2 * own.rows())})
    np.testing.assert_allclose(staged_logits(doubled), 2 * staged_logits(network), atol=1e-5)
    np.testing.assert_array_equal(staged_logits(doubled.on_source()), staged_logits(network))


def test_a_tensor_that_is_absent_is_refused_and_not_made_up(tmp_path, checkpoint):
    path = shutil.copytree(checkpoint, tmp_path / "m") / "model.safetensors"
    tensors = safetensors.torch.load_file(path)
    del tensors["model.layers.1.mlp.up_proj.weight"]
    safetensors.torch.save_file(tensors, path)
    with pytest.raises(EngineError, match=r"it has no model\.layers\.1\.mlp\.up_proj\.weight"):
        LazyNetwork(path.parent)
