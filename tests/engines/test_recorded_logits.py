import numpy as np
import pytest
import transformers

from logitproof import api
from logitproof.engines.transformers_backend import TransformersBackend
from logitproof.errors import InputError
from logitproof.model.model import open_model
from logitproof.results.logits import log_probabilities
from tests.tiny import TOKEN_IDS, quick_only
from tests.traces import causes, saved


def logprobs(logits):
    return log_probabilities(logits).astype(np.float32)


def top(logits, count=20):
    # The alternatives are in no order.
    ids = np.sort(np.argsort(-logits)[:, :count])
    return {"top_ids": ids, "top_logprobs": np.take_along_axis(logprobs(logits), ids, axis=1)}


def padded(values, counts=20):
    return np.where(np.argsort(np.argsort(-values)) < np.reshape(counts, (-1, 1)), values, -np.inf)


FORMS = {
    "top 20": top,
    "top 2": lambda x: top(x, 2),
    "top 20 of the last": lambda x: {name: rows[-1] for name, rows in top(x).items()},
    "top 20 in float16": lambda x: top(x) | {"top_logprobs": top(x)["top_logprobs"].astype(np.float16)},
    "logprobs": lambda x: {"logprobs": logprobs(x)[None]},
    "logprobs as logits": lambda x: {"logits": logprobs(x)},
    "large constants": lambda x: {"logits": x + np.linspace(-3000, 3000, len(x), dtype=np.float32)[:, None]},
    "padded logits": lambda x: {"logits": padded(x + 7)},
    "unevenly padded logprobs": lambda x: {"logprobs": padded(logprobs(x), 5 + np.arange(len(x)))},
}


@pytest.fixture(scope="module")
def sound(checkpoint):
    return TransformersBackend(open_model(checkpoint)).trace(TOKEN_IDS)


@pytest.fixture(scope="module")
def with_another_base(checkpoint):
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    config.rope_parameters["rope_theta"] = 1e4
    return TransformersBackend(open_model(checkpoint), config).logits(TOKEN_IDS)


@pytest.fixture
def judged(tmp_path, checkpoint):
    return lambda entries, **options: api.verify(checkpoint, engine=saved(tmp_path, entries, None), **options)


@pytest.mark.parametrize("reference", ["auto", "transformers"])
@pytest.mark.parametrize("form", FORMS)
def test_a_sound_engine_passes_in_every_form(judged, sound, form, reference):
    result = judged(FORMS[form](sound["logits"]), reference=reference)
    assert (result.verdict, result.metrics["engine.same_top_rate"]) == ("pass", 1)
    assert result.metrics["engine.mean_kl"] < 1e-5
    assert ("likeliest tokens at each position" in str(result.not_checked)) == ("top" in form or "padded" in form)


@pytest.mark.parametrize("form", FORMS)
def test_a_constant_is_no_fault_where_the_head_is_judged_alone(judged, sound, form):
    assert judged({"final_norm": sound["final_norm"]} | FORMS[form](sound["logits"])).verdict == "pass"


@pytest.mark.parametrize(
    ("form", "reference"),
    quick_only(
        [*((form, "auto") for form in FORMS), ("top 20", "transformers"), ("logprobs", "transformers")],
        ("top 20", "auto"),
    ),
)
def test_a_fault_is_named_in_every_form(judged, with_another_base, form, reference):
    assert causes(judged(FORMS[form](with_another_base), reference=reference)) == [("engine", "rope_base")]


@pytest.mark.parametrize("form", ["top 20", "logprobs"])
def test_a_temperature_is_a_fault(judged, sound, form):
    result = judged({"final_norm": sound["final_norm"]} | FORMS[form](sound["logits"] / 0.99))
    assert causes(result) == [("engine", "tensor_scaled")]


@pytest.mark.parametrize("reference", quick_only(["auto", "transformers"], "auto"))
def test_a_likely_token_that_is_left_out_is_a_fault(judged, sound, reference):
    logits = sound["logits"].copy()
    logits[5, logits[5].argmax()] = -30
    (found,) = judged({"final_norm": sound["final_norm"]} | top(logits), reference=reference).findings
    assert found.position == 5


def test_a_constant_that_drowns_the_logits_is_no_pass(judged, sound):
    assert judged({"logits": sound["logits"] + np.float32(1e9)}).verdict != "pass"


@pytest.mark.parametrize(("form", "value"), [("logprobs as logits", -np.inf), ("top 20", np.nan), ("top 20", np.inf)])
def test_a_value_that_is_no_padding_is_still_not_finite(judged, sound, form, value):
    entries = FORMS[form](sound["logits"])
    [*entries.values()][-1][:, 3] = value
    assert causes(judged(entries)) == [("engine", "nonfinite")]


def test_a_score_for_each_token_is_left_aside(judged, sound):
    result = judged({"blk.1.resid_post": sound["blk.1.resid_post"], "logprobs": -np.ones(len(TOKEN_IDS))})
    assert (result.verdict, "The trace's 'logprobs'" in str(result.not_checked)) == ("pass", True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids, x: {"top_ids": ids}, "top_ids needs top_logprobs"),
        (lambda ids, x: {"top_logprobs": x}, "top_logprobs needs top_ids"),
        (lambda ids, x: {"logprobs": x}, "Save the likeliest few as top_ids and top_logprobs"),
        (lambda ids, x: {"top_ids": x, "top_logprobs": ids}, "must be integers and top_logprobs floats"),
        (lambda ids, x: {"top_ids": ids[1:], "top_logprobs": x[1:]}, "a row for each of the 24 tokens"),
        (lambda ids, x: {"top_ids": ids.T, "top_logprobs": x.T}, "a row for each of the 24 tokens"),
        (lambda ids, x: {"top_ids": ids[:, :1], "top_logprobs": x[:, :1]}, "row 0 .* has fewer than two tokens"),
        (lambda ids, x: {"top_ids": ids + 300, "top_logprobs": x}, "but the vocabulary has 320 tokens"),
        (lambda ids, x: {"top_ids": ids * 0, "top_logprobs": x}, "row 0 of top_ids names a token twice"),
    ],
)
def test_malformed_predictions_are_refused(judged, sound, change, message):
    with pytest.raises(InputError, match=message):
        judged(change(*top(sound["logits"]).values()))
