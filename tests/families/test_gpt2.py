import shutil

import safetensors.torch
import torch

from logitproof.model.model import open_model
from tests.tiny import warned


def test_a_shorter_table_of_positions_is_only_a_shorter_context(family_checkpoint, verify_own):
    cut = {"position_embd.weight": lambda rows: rows[:48]}
    result = verify_own(family_checkpoint("gpt2"), {"gpt2.context_length": 48}, cut)
    assert (result.verdict, warned(result)) == ("pass", [("file", "context_length")])


def test_the_published_layout_has_no_prefix_and_keeps_its_masks(tmp_path, family_checkpoint):
    folder = shutil.copytree(family_checkpoint("gpt2"), tmp_path / "m")
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    bare = {name.removeprefix("transformer."): each for name, each in saved.items()}
    safetensors.torch.save_file(bare | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}, folder / "model.safetensors")
    assert open_model(folder).graph == open_model(family_checkpoint("gpt2")).graph
