import json
import shutil
from dataclasses import replace

import pytest

from logitproof import api
from logitproof.engines.feeds import LONG_PROMPT
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import spread_ids
from logitproof.formats.gguf_writer import typed
from logitproof.model.model import open_model
from tests.tiny import TOKEN_IDS, edit_json, places, rewrite_gguf, write_jsonl
from tests.traces import saved

pytestmark = pytest.mark.slow


def test_another_mscale_needs_a_key_that_llama_cpps_converter_does_not_write(
    tmp_path, family_checkpoint, verify_own, ids_file
):
    source = shutil.copytree(family_checkpoint("deepseek_v32"), tmp_path / "source")
    rope = json.loads((source / "config.json").read_text())["rope_parameters"]
    edit_json(source / "config.json", rope_parameters=rope | {"mscale": 0.707, "mscale_all_dim": 0.707})
    api.convert(source, tmp_path / "ours.gguf")
    assert api.verify(tmp_path / "ours.gguf", source=source, prompts=ids_file).verdict == "pass"
    result = verify_own(source, {"deepseek32.rope.scaling.attn_factor": None})
    assert places(result) == [("file", "rope_scaling", "blk.0.index_q_rope")]


def test_without_its_key_glm_shares_selections_only_at_a_context_of_a_million(tmp_path, family_checkpoint):
    api.convert(family_checkpoint("glm_moe_dsa"), path := tmp_path / "m.gguf")
    assert open_model(path).graph["blk.1.scores"].inputs[2] == "blk.0.selection"
    header = open_model(path).gguf
    unlisted = {key: field for key, field in header.fields.items() if not key.endswith("indexer.types")}
    family = open_model(path).family
    for context, sharing in ((2**20 - 1, set()), (2**20, {3, 4, 5, 7})):
        sizes = {"glm-dsa.context_length": typed(context), "glm-dsa.block_count": typed(8)}
        assert family.read_gguf(replace(header, fields=unlisted | sizes))[0].sharing_layers == sharing


def test_a_prompt_too_long_for_whole_scores_keeps_its_selection(tmp_path, family_checkpoint):
    source = shutil.copytree(family_checkpoint("glm_moe_dsa"), tmp_path / "source")
    edit_json(source / "config.json", max_position_embeddings=1024)
    api.convert(source, tmp_path / "m.gguf")
    prompts = write_jsonl(tmp_path / "long.jsonl", {"token_ids": spread_ids(500, LONG_PROMPT + 8)})
    assert api.verify(tmp_path / "m.gguf", source=source, prompts=prompts, max_tokens=1024).verdict == "pass"


def test_ties_cannot_excuse_most_of_the_few_tokens_that_an_indexer_chooses_for(tmp_path, family_checkpoint):
    source = shutil.copytree(family_checkpoint("deepseek_v32"), tmp_path / "source")
    edit_json(source / "config.json", index_topk=len(TOKEN_IDS))
    api.convert(source, ignoring := tmp_path / "ignoring.gguf")
    # With no weight on any head, all keys tie.
    tied = {f"blk.{layer}.indexer.proj.weight": lambda values: values * 0 for layer in range(2)}
    keys = {"deepseek32.attention.indexer.top_k": len(TOKEN_IDS) - 4}
    path = rewrite_gguf(ignoring, tmp_path / "m.gguf", keys, tied)
    trace = saved(tmp_path, NumpyBackend(open_model(ignoring)).trace(TOKEN_IDS))
    assert api.verify(path, engine=trace).verdict == "inconclusive"
