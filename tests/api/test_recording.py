import subprocess
import sys

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
import transformers
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from logitproof import api
from logitproof.errors import InputError
from logitproof.formats.traces import read_trace
from tests.tiny import TOKEN_IDS, quick_only
from tests.traces import causes


def loaded(library, checkpoint, **changes):
    if library == "mlx":
        model = load_model(checkpoint, model_config=changes)[0]
        model.set_dtype(mx.float32)
        return model
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    config.rope_parameters |= changes
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, config=config, dtype=torch.float32)


@pytest.fixture
def judged(tmp_path, checkpoint):
    def judge(model, reference="auto", **options):
        trace = api.record(model, TOKEN_IDS, tmp_path / "t.safetensors", **options)
        return api.verify(checkpoint, engine=trace, reference=reference)

    return judge


@pytest.mark.parametrize("reference", quick_only(["auto", "transformers"], "auto"))
@pytest.mark.parametrize("library", ["torch", "mlx"])
def test_a_sound_model_passes_and_a_fault_is_named(judged, checkpoint, library, reference):
    sound = judged(loaded(library, checkpoint), reference)
    assert sound.verdict == "pass"
    assert {"model.layers.1.output", "model.layers.0.mlp.down_proj.input"} <= set(sound.details["pairs"].values())
    (found,) = judged(loaded(library, checkpoint, rope_theta=1e4), reference).findings
    assert (found.cause, found.layer) == ("rope_base", 0)


def test_what_the_model_returns_is_judged_though_its_head_is_right(judged, checkpoint):
    model = loaded("torch", checkpoint)
    assert causes(judged(model, run=lambda ids: (model(ids).logits * 1.1, None))) == [("engine", "tensor_scaled")]
    assert judged(model, run=lambda ids: model(ids).logits[:, -1].log_softmax(-1)).verdict == "pass"


@pytest.mark.parametrize("library", ["torch", "mlx"])
def test_a_model_in_16_bits_declares_that(judged, tmp_path, checkpoint, library):
    model = loaded(library, checkpoint)
    model.set_dtype(mx.bfloat16) if library == "mlx" else model.bfloat16()
    assert judged(model).verdict == "pass"
    assert read_trace(tmp_path / "t.safetensors").declared.precision == "bfloat16"


def test_chunks_show_a_cache_that_is_lost(judged, checkpoint):
    model = loaded("mlx", checkpoint)
    cache, chunks = make_prompt_cache(model), (13, 9, 1, 1)
    assert judged(model, run=lambda ids: model(ids, cache=cache), chunks=chunks).verdict == "pass"
    (found,) = judged(model, run=model, chunks=chunks).findings
    assert (found.cause, found.position) == ("cache_state", 13)


@pytest.mark.parametrize("nn", [torch.nn, mlx.nn])
def test_the_model_is_left_as_it_was_even_after_an_error(tmp_path, nn):
    shared = nn.Linear(4, 4)
    model = nn.Sequential(nn.Embedding(320, 4), shared, nn.Dropout(0.5), shared, nn.Linear(4, 320))
    shared.eval()

    def state():
        hooks = ("_forward_hooks", "_forward_pre_hooks")
        return [(type(x), x.training, [len(vars(x).get(name, ())) for name in hooks]) for x in model.modules()]

    before = state()
    traces = [np.load(api.record(model, TOKEN_IDS, tmp_path / name)) for name in ("a.npz", "b.npz")]
    with pytest.raises(ZeroDivisionError):
        api.record(model, TOKEN_IDS, tmp_path / "c.npz", run=lambda ids: 1 / 0)
    assert (state(), torch.is_grad_enabled(), (tmp_path / "c.npz").exists()) == (before, True, False)
    # Dropout was off, and each distinct value is kept once: the embedding, two products, the head, and the logits.
    assert np.array_equal(traces[0]["logits"], traces[1]["logits"])
    assert sorted(traces[0][name].shape[1:] for name in traces[0]) == [(), (4,), (4,), (4,), (320,), (320,)]


def test_a_value_is_kept_as_it_was_before_a_change_in_place(tmp_path):
    model = torch.nn.Sequential(torch.nn.Embedding(320, 4), torch.nn.ReLU(inplace=True))
    trace = np.load(api.record(model, TOKEN_IDS, tmp_path / "t.npz"))
    assert np.array_equal(trace["0.output"], model[0].weight.detach()[TOKEN_IDS])


def test_a_compiled_part_of_an_mlx_model_is_passed_over(tmp_path):
    model = mlx.nn.Sequential(mlx.nn.Embedding(320, 4), mlx.nn.Linear(4, 4), mlx.nn.Linear(4, 320))
    embed, inner, head = model.layers
    trace = api.record(model, TOKEN_IDS, tmp_path / "t.npz", run=lambda x: head(mx.compile(inner.__call__)(embed(x))))
    assert set(np.load(trace)) == {"token_ids", "layers.0.output", "layers.2.input", "layers.2.output", "logits"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"module": len}, "only a torch.nn.Module or an mlx.nn.Module"),
        ({"token_ids": [[1, 2]]}, "one row of integer token ids"),
        ({"token_ids": []}, "no token ids"),
        ({"out": "t.json"}, "ends in .safetensors or .npz"),
        ({"chunks": (12, 12)}, "chunks need `run`"),
        ({"chunks": (12, 11), "run": len}, "add up to 23 tokens, but there are 24"),
        ({"cache_type": "q9"}, "cache_type: Input should be"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, given, message):
    usual = {"module": torch.nn.Embedding(320, 4), "token_ids": TOKEN_IDS, "out": tmp_path / "t.npz"}
    with pytest.raises(InputError, match=message):
        api.record(**usual | given)


@pytest.mark.slow
def test_the_api_imports_neither_library():
    code = "import sys, logitproof.api; print(sorted({'mlx', 'torch'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
