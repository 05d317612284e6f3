import json
from dataclasses import replace
from urllib.request import Request, urlopen

import numpy as np
import pytest

from logitproof import api
from logitproof.engines.llamacpp.runner import Runner
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.errors import InputError
from logitproof.formats.vectors import read_vector
from logitproof.model.model import open_model
from logitproof.results.logits import log_probabilities
from logitproof.steering.directions import direction, separation
from logitproof.steering.native import NativeSteerable
from logitproof.steering.steerable import Steerable
from tests.engines.test_server import serving
from tests.tiny import TOKEN_IDS, rewrite_gguf, write_checkpoint, write_jsonl

POSITIVE, NEGATIVE = ([[*TOKEN_IDS[first : first + 9], last] for first in range(8)] for last in (7, 250))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    source = write_checkpoint(tmp_path_factory.mktemp("deep") / "m", num_hidden_layers=4, max_position_embeddings=128)
    for name in ("f32", "q4_0"):
        api.convert(source, source.with_name(f"{name}.gguf"), type=name)
    return source


@pytest.fixture
def calibrate(tmp_path, deep):
    def run(model="m", positive=POSITIVE, negative=NEGATIVE, **options):
        sides = {
            side: write_jsonl(tmp_path / f"{side}.jsonl", *({"token_ids": ids} for ids in prompts))
            for side, prompts in (("positive", positive), ("negative", negative))
        }
        return api.calibrate(deep.parent / model, tmp_path / "v.gguf", **sides, **options)

    return run


def failed(result):
    return [canary["name"] for canary in result.details["canaries"] if not canary["passed"]]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["m", "f32.gguf", "q4_0.gguf"])
def test_the_vector_is_the_difference_of_means_of_all_pairs_times_the_strength(tmp_path, deep, calibrate, model):
    result = calibrate(model)
    layer, strength = result.details["layer"], result.details["strength"]
    reference, tap = NumpyBackend(open_model(deep.parent / model), "float64"), f"blk.{layer}.resid_post"
    means = [np.mean([reference.trace(ids, [tap])[tap][-1] for ids in side], axis=0) for side in (POSITIVE, NEGATIVE)]
    vector = read_vector(tmp_path / "v.gguf")
    np.testing.assert_allclose(vector.directions[layer], strength * (means[0] - means[1]), atol=1e-5)
    assert (failed(result), vector.alpha, result.details["effect_shown"]) == ([], 1, True)
    effects = {dose["strength"]: dose["effect"] for dose in result.details["doses"]}
    assert strength == min(each for each, effect in effects.items() if effect >= 0.9 * max(effects.values()))
    assert len(result.details["openings"]) == 8


@pytest.mark.slow
def test_llama_server_loads_the_file_and_gives_our_log_probabilities(tmp_path, deep, calibrate):
    calibrate("f32.gguf", layer=2)
    steerable = NativeSteerable(open_model(deep))
    plain = log_probabilities(steerable.probe([TOKEN_IDS]))[0]
    steerable.bind(read_vector(tmp_path / "v.gguf"))
    ours = log_probabilities(steerable.probe([TOKEN_IDS]))[0]
    options = ("--control-vector", tmp_path / "v.gguf", "-ctk", "f32", "-ctv", "f32", "-fa", "off")
    body = {"prompt": TOKEN_IDS, "n_predict": 1, "n_probs": 50, "temperature": 0, "logit_bias": [[70, 1e4]]}
    with (
        serving(deep.with_name("f32.gguf"), *options) as url,
        urlopen(Request(f"{url}/completion", json.dumps(body).encode())) as answer,
    ):
        top = json.load(answer)["completion_probabilities"][0]["top_logprobs"]
    ids, theirs = [each["id"] for each in top], [each["logprob"] for each in top]
    assert np.abs(ours[ids] - theirs).max() < 1e-3 < 0.1 < np.abs(plain[ids] - theirs).max()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["f32.gguf", "q4_0.gguf"])
def test_one_layer_off_in_llama_cpp_is_caught_and_leaves_no_file(tmp_path, calibrate, monkeypatch, model):
    real = Runner.empty_context

    def late(self, *arguments):
        meant, self.control = self.control, {layer + 1: each for layer, each in self.control.items()}
        real(self, *arguments)
        self.control = meant

    monkeypatch.setattr(Runner, "empty_context", late)
    result = calibrate(model, layer=2)
    assert (result.verdict, failed(result), (tmp_path / "v.gguf").exists()) == ("fail", ["llamacpp"], False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("canary", "method", "spoil"),
    [
        ("alpha_zero", "bind", lambda real: lambda self, *vectors: real(self, *(replace(v, alpha=1) for v in vectors))),
        ("alpha_real", "_steer", lambda _: lambda self, site, layer, x: x),
        ("before_layer", "_steer", lambda real: lambda self, site, layer, x: real(self, site, layer + 1, x)),
        (
            "cleared",
            "bind",
            lambda real: (
                lambda self, *vectors: (
                    real(self, *vectors) or setattr(self, "clear", int if not vectors[0].alpha else self.clear)
                )
            ),
        ),
    ],
)
def test_each_canary_can_fail(calibrate, monkeypatch, canary, method, spoil):
    monkeypatch.setattr(Steerable, method, spoil(getattr(Steerable, method)))
    assert canary in failed(calibrate(layer=2, hook="ffn_out"))


@pytest.mark.slow
def test_project_stores_a_unit_direction_and_keeps_alpha_apart(tmp_path, calibrate):
    result = calibrate(layer=1, mode="project", strength=0.5, hook="attn_out", site="resid_post", method="pca")
    vector = read_vector(tmp_path / "v.gguf")
    assert (vector.alpha, np.linalg.norm(vector.directions[1])) == (0.5, pytest.approx(1))
    assert any("was captured at" in line for line in result.summary)
    assert "ignores GLP's keys" in result.not_checked[0]


def test_noise_does_not_separate_and_pca_finds_a_shared_shift():
    noise = np.random.default_rng(0).normal(size=(30, 1, 50))
    assert separation(noise)["separation.p_value"] > 0.05
    assert separation(noise + 2)["separation.p_value"] == 0.001
    np.testing.assert_allclose(direction(noise / 100 + 2, "pca"), 2, atol=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"negative": POSITIVE[::-1]}, "identical"),
        ({"positive": POSITIVE[:2], "negative": NEGATIVE[:2]}, "too few prompts: 2"),
        ({"positive": POSITIVE[:1] * 8, "negative": NEGATIVE[:1] * 8}, "too few prompts: 1"),
        ({"positive": POSITIVE[1:]}, "7 positive and 8 negative"),
        ({"positive": [*POSITIVE[1:], [5] * 129]}, "line 8: the prompt has 129 tokens"),
        ({"layer": 0}, "blocks 1 to 3"),
        ({"site": "logits"}, "no site 'logits'"),
        ({"per_stream": True}, "several streams"),
    ],
)
def test_bad_input_leaves_no_file(tmp_path, calibrate, options, message):
    with pytest.raises(InputError, match=message):
        calibrate(**options)
    assert {path.suffix for path in tmp_path.iterdir()} == {".jsonl"}


def test_a_gguf_without_a_reference_is_refused_by_name(tmp_path, deep, calibrate):
    keys = {f"rwkv7.{key}": 4 for key in ("block_count", "embedding_length", "context_length")}
    path = rewrite_gguf(deep.with_name("f32.gguf"), tmp_path / "m.gguf", keys | {"general.architecture": "rwkv7"})
    with pytest.raises(InputError, match=r"'rwkv7' GGUF .* checkpoint"):
        calibrate(path)
