import shutil

import pytest

from logitproof import api
from logitproof.contract.planting.narrow_engines import as_bfloat16
from tests.engines.test_server import serving
from tests.headlines import verdicts
from tests.tiny import TOKEN_IDS, edit_json, quick_only, rewrite_gguf, warned, write_checkpoint
from tests.traces import bench_of, causes, saved


@pytest.fixture(scope="module")
def unrounded_yarn(tmp_path_factory, family_checkpoint):
    """llama.cpp rounds YaRN's bounds, and this checkpoint does not."""
    source = shutil.copytree(family_checkpoint("gpt_oss"), tmp_path_factory.mktemp("yarn") / "source")
    rope = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 24}
    edit_json(source / "config.json", rope_parameters=rope | {"truncate": False}, max_position_embeddings=192)
    api.convert(source, source.with_suffix(".gguf"))
    return source, source.with_suffix(".gguf")


@pytest.mark.parametrize("precision", quick_only(["float32", "bfloat16"], "float32"))
@pytest.mark.parametrize("rounds", [False, True])
def test_only_an_engine_that_copies_llama_cpps_mistake_fails(tmp_path, unrounded_yarn, ids_file, rounds, precision):
    (source, file), bench = unrounded_yarn, bench_of(unrounded_yarn[0])
    bench.config.rope_parameters["truncate"] = rounds
    if precision == "bfloat16":
        as_bfloat16(bench)
    trace = saved(tmp_path, bench.engine.trace(TOKEN_IDS), ("routing", "resid_post", "logits"), precision=precision)
    result = api.verify(file, source=source, engine=trace, prompts=ids_file)
    assert verdicts(result).startswith(f"engine: {'fail' if rounds else 'pass'}; file: pass")
    assert causes(result) + warned(result) == [("engine", "rope_scaling")]


@pytest.mark.parametrize(
    ("window", "tokens", "expected"), [(8, 24, []), (None, 24, [("engine", "sliding_window")]), (None, 8, [])]
)
def test_a_window_that_no_gguf_records_is_asked_of_a_trace(tmp_path, ids_file, window, tokens, expected):
    source = write_checkpoint(tmp_path / "m", model_type="mistral", sliding_window=8)
    api.convert(source, file := tmp_path / "m.gguf")
    (bench := bench_of(source)).config.sliding_window = window
    trace = saved(tmp_path, bench.engine.trace(TOKEN_IDS[:tokens]), token_ids=TOKEN_IDS[:tokens])
    assert causes(api.verify(file, source=source, engine=trace, prompts=ids_file)) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("base", "engine"), [(50_000.0, "pass"), (1000.0, "pass"), (200.0, "fail")])
def test_an_engine_may_follow_a_wrong_file_or_its_source(tmp_path, checkpoint, converted, ids_file, base, engine):
    file = rewrite_gguf(converted(), tmp_path / "m.gguf", {"llama.rope.freq_base": 1000.0})
    (bench := bench_of(checkpoint)).config.rope_parameters["rope_theta"] = base
    trace = saved(tmp_path, bench.engine.trace(TOKEN_IDS))
    assert (
        verdicts(api.verify(file, source=checkpoint, engine=trace, prompts=ids_file)) == f"engine: {engine}; file: fail"
    )


@pytest.mark.slow
@pytest.mark.parametrize("of_the_source", [False, True])
def test_a_trace_is_judged_on_the_weights_that_made_it(tmp_path, checkpoint, converted, ids_file, of_the_source):
    bench = bench_of(checkpoint, checkpoint if of_the_source else converted("q8_0"))

    def verify():
        trace = saved(tmp_path, bench.engine.trace(TOKEN_IDS))
        return api.verify(converted("q8_0"), source=checkpoint, engine=trace, prompts=ids_file)

    sound = verify()
    assert (sound.verdict, "the source's weights and not the file's" in str(sound.summary)) == ("pass", of_the_source)
    bench.module(1, "q", parent=True).scaling *= 1.01
    assert causes(verify()) == [("engine", "attention_scale")]


@pytest.mark.slow
@pytest.mark.parametrize("function", ["gelu", "gelu_pytorch_tanh"])
def test_llama_cpps_near_stand_in_stays_a_warning(tmp_path, family_checkpoint, ids_file, function):
    source = shutil.copytree(family_checkpoint("gpt_neox"), tmp_path / "m")
    edit_json(source / "config.json", hidden_act="gelu")
    api.convert(source, file := tmp_path / "m.gguf")
    (bench := bench_of(source)).config.hidden_act = function
    result = api.verify(file, source=source, engine=saved(tmp_path, bench.engine.trace(TOKEN_IDS)), prompts=ids_file)
    assert (result.verdict, warned(result)) == ("pass", [("engine", "activation")])


@pytest.mark.slow
def test_a_server_is_held_to_the_source(tmp_path, unrounded_yarn, checkpoint, converted, ids_file):
    source, file = unrounded_yarn
    with serving(file) as url:
        assert causes(api.verify(file, source=source, engine=url, prompts=ids_file)) == [("engine", "rope_scaling")]
    wrong = rewrite_gguf(converted(), tmp_path / "m.gguf", {"llama.rope.freq_base": 1000.0})
    for options in ([], ["--rope-freq-base", "50000"]):
        with serving(wrong, *options) as url:
            assert causes(api.verify(wrong, source=checkpoint, engine=url, prompts=ids_file)) == [("file", "rope_base")]
