import json

import pytest
import safetensors.torch

from logitproof import api
from tests.headlines import verdicts
from tests.tiny import places, warned, write_checkpoint


def pooling_by(folder, mode):
    """Saved as sentence-transformers saves one: without a head, and without `model.` before each name."""
    weights = safetensors.torch.load_file(write_checkpoint(folder) / "model.safetensors")
    bare = {name.removeprefix("model."): each for name, each in weights.items() if name != "lm_head.weight"}
    safetensors.torch.save_file(bare, folder / "model.safetensors")
    (folder / "modules.json").write_text(
        json.dumps([{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}])
    )
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(
        json.dumps({"pooling_mode_cls_token": False, f"pooling_mode_{mode}": True})
    )
    return folder


@pytest.mark.parametrize("stored", [None, 0, 1])
def test_a_pooling_that_was_lost_or_changed_is_found(tmp_path, verify_own, mended, stored):
    source = pooling_by(tmp_path / "m", "lasttoken")
    result = verify_own(source, {"llama.pooling_type": stored})
    assert places(result) == [("file", "pooling", None)]
    assert verdicts(mended(result, source, "llamacpp")) == "engine: pass; file: pass"


def test_a_pooling_that_gguf_lacks_is_the_engines_fault(tmp_path, ids_file):
    api.convert(pooling_by(tmp_path / "mean", "mean_tokens"), tmp_path / "m.gguf")
    result = api.verify(tmp_path / "m.gguf", source=pooling_by(tmp_path / "max", "max_tokens"), prompts=ids_file)
    assert places(result) == [("engine", "pooling", None)]


def test_a_shorter_context_is_a_warning_and_a_longer_one_nothing(verify_changed):
    shorter, longer = (verify_changed({"llama.context_length": length}) for length in (32, 128))
    assert (shorter.verdict, warned(shorter), longer.warnings) == ("pass", [("file", "context_length")], [])
