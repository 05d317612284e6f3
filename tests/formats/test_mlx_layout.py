import pytest

from logitproof.contract.kit.models import RECIPES
from logitproof.contract.kit.writing import _write_checkpoint
from logitproof.errors import UnsupportedError
from logitproof.formats.safetensors_reader import read_checkpoint_tensors
from logitproof.model.model import open_model
from logitproof.verify.file.weights.pairing import compare_weights
from tests.packers import by_mlx
from tests.tiny import write_checkpoint

# mlx-lm stacks, splits, transposes, renames or shifts some tensors of each.
REARRANGED = (
    *("mixtral", "qwen3-moe", "qwen3.5-moe", "gemma4", "gpt-oss", "deepseek-v3"),
    *("gpt2", "gpt-neox", "lfm2-moe", "granitemoehybrid", "nemotron-h-moe"),
)


@pytest.mark.slow
@pytest.mark.parametrize("name", REARRANGED)
def test_what_mlx_lm_saves_has_its_sources_weights(tmp_path, name):
    _write_checkpoint(source := tmp_path / "source", RECIPES[name])
    for quantize in (False, True):
        by_mlx(source, out := tmp_path / f"{quantize}", quantize=quantize, dtype="bfloat16")
        report = compare_weights(open_model(source), open_model(out))
        assert (report.faults, report.needed) == ([], [])


def test_a_family_whose_weights_mlx_lm_rescales_is_refused(tmp_path):
    folder = write_checkpoint(tmp_path / "m", model_type="falcon_h1", quantization={"bits": 4})
    with pytest.raises(UnsupportedError, match="rescales the weights of 'falcon_h1'"):
        read_checkpoint_tensors(folder)
