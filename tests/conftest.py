from functools import cache
from pathlib import Path
from random import Random

import pytest
import torch

from logitproof import api
from logitproof.contract.planting import checkpoints
from tests.tiny import TOKEN_IDS, write_checkpoint, write_jsonl

PAIRS = Path(__file__).resolve().parents[2] / "shared" / "fixtures" / "pairs"


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """One workspace for all tests, because creating MLflow's database takes seconds."""
    folder = tmp_path_factory.mktemp("home") / "a b,c=d%20 é"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOGITPROOF_HOME", str(folder))
        yield folder


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny") / "source")


@pytest.fixture(scope="session")
def converted(checkpoint):
    def convert(type_name="f32"):
        path = checkpoint.with_name(f"{type_name}.gguf")
        if not path.exists():
            api.convert(checkpoint, path, type=type_name)
        return path

    return convert


@pytest.fixture(scope="session")
def family_checkpoint(tmp_path_factory):
    """A random model of a native family, saved by transformers."""

    @cache
    def write(model_type):
        config = checkpoints.random_config(model_type, Random(0))
        return checkpoints.write_checkpoint(tmp_path_factory.mktemp(model_type) / "source", config, seed=0)

    return write


@pytest.fixture(params=["cpu", "cuda"])
def device_name(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")
    return request.param


@pytest.fixture(scope="session")
def ids_file(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("prompts") / "ids.jsonl", {"token_ids": TOKEN_IDS})


@pytest.fixture(scope="session")
def pairs():
    """Checkpoints with their conversions by llama.cpp's own converter."""
    if not PAIRS.is_dir():
        pytest.skip("no folder of independently converted pairs beside the checkout")
    return PAIRS
