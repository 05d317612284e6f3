"""Each engine's example, as `conform` runs it. The faults are those that the pinned versions really have."""

import shlex
import sys

import pytest

from logitproof import api
from logitproof.locations import EXAMPLES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def outcomes(made_once):
    names = ["bert", "gemma4", "granitemoehybrid", "llama", "llama3", "phi3-window"]
    kit = made_once("kit for the examples", lambda path: api.kit(path, models=names))

    def conform(models, **engine):
        judged = api.conform(kit, models=models, **engine).as_dict()["models"]
        return {each["name"]: [x["cause"] for x in each["findings"]] or each["verdict"] for each in judged}

    return conform


def test_transformers(outcomes):
    command = shlex.join([sys.executable, str(EXAMPLES / "trace_transformers.py")]) + " {model} {tokens} {trace}"
    expected = {"bert": "pass", "gemma4": "pass"}
    assert outcomes(expected, command=command, types="checkpoint") == expected


def test_mlx_lm(outcomes):
    # mlx-lm scales Gemma 4's embeddings outside their modules, whose outputs only resemble our taps.
    expected = {"gemma4": "pass", "granitemoehybrid": ["gqa_mapping"], "phi3-window": ["sliding_window"]}
    assert outcomes([*expected, "bert"], engine="mlx-lm") == expected | {"bert": "unsupported"}


def test_tinygrad(outcomes, monkeypatch):
    monkeypatch.setenv("DEV", "CPU")
    monkeypatch.setenv("CC", "clang")
    expected = {"llama": "pass", "llama3": ["rope_scaling"], "phi3-window": "unsupported"}
    assert outcomes(expected, engine="tinygrad", types="f32") == expected
