import json
import shutil

from logitproof import api
from tests.tiny import edit_json, places


def test_a_zero_mscale_all_dim_means_yarns_usual_magnitude(tmp_path, family_checkpoint, verify_own, ids_file):
    source = shutil.copytree(family_checkpoint("ministral3"), tmp_path / "m")
    rope = json.loads((source / "config.json").read_text())["rope_parameters"]
    edit_json(source / "config.json", rope_parameters=rope | {"mscale": 1.0, "mscale_all_dim": 0})
    result = verify_own(source, {"mistral3.rope.scaling.yarn_log_multiplier": 1.0})
    assert places(result) == [("file", "rope_scaling", "blk.0.q_rope")]
    assert api.verify(source, engine="transformers", prompts=ids_file).verdict == "pass"
