import json
import shutil

import pytest

from logitproof import api
from tests.headlines import verdicts
from tests.tiny import places, rewrite_gguf


def with_pooling(source, folder, mode):
    shutil.copytree(source, folder)
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "mode"), [("bert", "mean_tokens"), ("nomic_bert", "cls_token"), ("qwen3", "lasttoken")]
)
def test_the_pooled_vector_is_judged_and_swept(tmp_path, family_checkpoint, ids_file, model_type, mode):
    source = with_pooling(family_checkpoint(model_type), tmp_path / "m", mode)
    api.convert(source, path := tmp_path / "m.gguf", type="q8_0")
    result = api.verify(path, source=source, prompts=ids_file)
    assert verdicts(result) == "engine: pass; file: pass"
    assert 0 < result.metrics["engine.max_cosine_distance"] < 0.01
    assert 0 < result.metrics["file.max_cosine_distance"] < 0.01
    swept = api.ablate(path, components="ffn", prompts=ids_file)
    assert all(0 < row["cosine_distance"] <= 2 for row in swept.details["components"])


def test_another_pooling_is_the_files_fault(tmp_path, family_checkpoint, ids_file):
    source = with_pooling(family_checkpoint("bert"), tmp_path / "m", "mean_tokens")
    api.convert(source, tmp_path / "own.gguf")
    path = rewrite_gguf(tmp_path / "own.gguf", tmp_path / "m.gguf", {"bert.pooling_type": 2})
    assert [each[:2] for each in places(api.verify(path, source=source, prompts=ids_file))] == [("file", "pooling")]
