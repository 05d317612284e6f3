import numpy as np
import pytest
import transformers

from logitproof import api
from logitproof.errors import InputError
from tests.tiny import TOKEN_IDS


@pytest.fixture(scope="module")
def kit(made_once):
    return made_once("kit of two", lambda path: api.kit(path, models=["llama", "phi3-window"]))


def network(path, **changes):
    checkpoint = path if path.is_dir() else path.with_name(path.name.removesuffix("-f32.gguf"))
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, **changes)


def engine(path, token_ids, trace, **changes):
    api.record(network(path, **changes), token_ids, trace)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["checkpoint", "f32"])
def test_a_kits_model_brings_its_tokens_and_its_source(kit, form):
    llama, phi3 = api.kit_models(kit, type=form)
    legs = api.assert_conforms(llama, engine).as_dict()["legs"]
    assert legs == {"engine": "pass", "file": "pass" if form == "f32" else "not checked"}
    with pytest.raises(AssertionError, match=r"(?s)^phi3-window.*engine: fail.*Cause: sliding_window.*What to do"):
        api.assert_conforms(phi3, lambda *given: engine(*given, sliding_window=None))
    allowed = api.assert_conforms(phi3, network(phi3, sliding_window=None), allow="sliding_window")
    assert "sliding_window" in [each.cause for each in allowed.warnings]


def test_a_kits_checkpoint_takes_a_trace_file(kit, tmp_path):
    engine(kit / "llama", TOKEN_IDS, trace := tmp_path / "trace.npz")
    assert api.assert_conforms(kit / "llama", trace).verdict == "pass"


def test_a_model_is_recorded_and_any_other_engine_goes_to_verify(checkpoint, ids_file):
    assert api.assert_conforms(checkpoint, network(checkpoint).float(), token_ids=TOKEN_IDS).verdict == "pass"
    assert api.assert_conforms(checkpoint, "torch", prompts=ids_file).verdict == "pass"


def test_nothing_short_of_a_judged_engine_passes(checkpoint, converted, ids_file):
    def embedding_alone(path, token_ids, trace):
        np.savez(trace, token_ids=token_ids, **api.open_model(path).trace(token_ids, taps="embed"))

    def half_the_tokens(path, token_ids, trace):
        engine(path, token_ids[:12], trace)

    for write, message in (
        (embedding_alone, "engine: inconclusive"),
        (half_the_tokens, "of other tokens than it was given"),
        (lambda *_: None, "wrote no trace"),
    ):
        with pytest.raises(AssertionError, match=message):
            api.assert_conforms(checkpoint, write, token_ids=TOKEN_IDS, allow="inconclusive")
    with pytest.raises(AssertionError, match="engine: not checked"):
        api.assert_conforms(converted(), "none", source=checkpoint, prompts=ids_file)


def test_bad_arguments_are_refused(tmp_path, checkpoint):
    with pytest.raises(InputError, match="no kit's model, so the engine needs `token_ids`"):
        api.assert_conforms(checkpoint, engine)
    with pytest.raises(InputError, match="give any other engine `prompts`"):
        api.assert_conforms(checkpoint, "torch", token_ids=TOKEN_IDS)
    with pytest.raises(InputError, match="is no kit"):
        api.kit_models(tmp_path)
    with pytest.raises(InputError, match="did you mean 'q8_0'"):
        api.kit_models(tmp_path, type="q8")
