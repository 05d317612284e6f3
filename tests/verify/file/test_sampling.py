import json

from logitproof import api
from tests.tiny import keys_of, rewrite_gguf, warned, write_checkpoint

TEMPERATURE, PENALTY, TOP_K = (f"general.sampling.{name}" for name in ("temp", "penalty_repeat", "top_k"))


def test_only_defaults_that_the_checkpoint_does_not_have_are_warned_of(tmp_path, verify_own):
    source, config = write_checkpoint(tmp_path / "m"), {"temperature": 0.6, "repetition_penalty": 1.1, "top_p": 0.9}
    (source / "generation_config.json").write_text(json.dumps(config))
    assert verify_own(source, {TEMPERATURE: 0.6, PENALTY: 1.1}).warnings == []
    result = verify_own(source, {TEMPERATURE: 5.0, PENALTY: 1.1, TOP_K: 1})
    assert (result.verdict, warned(result)) == ("pass", [("file", "sampling")])
    assert keys_of(result.warnings[0].remedy) == {TEMPERATURE: 0.6, TOP_K: None}


def test_a_parent_gguf_has_its_own_defaults(tmp_path, converted, ids_file):
    parent, file = (rewrite_gguf(converted(), tmp_path / f"{each}.gguf", {TOP_K: each}) for each in (20, 1))
    results = [api.verify(each, source=parent, engine="none", prompts=ids_file) for each in (parent, file)]
    assert [warned(each) for each in results] == [[], [("file", "sampling")]]
