import re

import numpy as np
import pytest

from logitproof import api
from tests.tiny import TOKEN_IDS, write_jsonl
from tests.traces import bench_of, saved

FEW = TOKEN_IDS[:3]


def unreached(result):
    """Returns the experts that the report names, by block."""
    notes = [line for line in result.not_checked if "no token was routed" in line]
    found = re.findall(r"in block (\d+), ([\d, ]*\d)", "".join(notes))
    return {int(block): [int(each) for each in experts.split(",")] for block, experts in found}


def idle(taps, rows=slice(None)):
    """Returns the first experts of each block that transformers did not choose."""
    routings = {int(tap.split(".")[1]): values for tap, values in taps.items() if tap.endswith(".routing")}
    return {block: np.flatnonzero(~values[rows].any(axis=0)).tolist()[:8] for block, values in routings.items()}


@pytest.fixture(scope="module")
def routed(tmp_path_factory, family_checkpoint):
    source, folder = family_checkpoint("qwen3_moe"), tmp_path_factory.mktemp("experts")
    api.convert(source, folder / "m.gguf")
    return source, folder / "m.gguf", bench_of(source).engine.trace(FEW)


@pytest.mark.parametrize("roles", [None, ["resid_post", "logits"]])
def test_a_trace_names_the_experts_that_it_did_not_use(tmp_path, routed, roles):
    _, file, taps = routed
    result = api.verify(file, engine=saved(tmp_path, taps, roles, token_ids=FEW))
    assert (result.verdict, unreached(result)) == ("pass", idle(taps))
    assert re.search(r"not reached: .*\d+ of \d+ experts", result.headline)


def test_the_last_logits_show_only_the_last_tokens_experts_of_the_last_block(tmp_path, routed):
    _, file, taps = routed
    result = api.verify(file, engine=saved(tmp_path, {"logits": taps["logits"][-1]}, token_ids=FEW))
    last = max(idle(taps))
    assert unreached(result) == idle(taps) | {last: idle(taps, slice(-1, None))[last]}


@pytest.mark.slow
@pytest.mark.parametrize("is_native", [True, False])
def test_llama_cpp_names_them_with_or_without_a_reference(tmp_path, monkeypatch, routed, is_native):
    source, file, taps = routed
    if not is_native:
        # The prompt that finds the pairs is judged too, and it repeats these tokens.
        taps = bench_of(source).engine.trace((FEW * 13)[:37])
        monkeypatch.setattr("logitproof.model.model.FAMILIES", [])
    result = api.verify(file, source=source, prompts=write_jsonl(tmp_path / "p.jsonl", {"token_ids": FEW}))
    assert (result.verdict, unreached(result)) == ("pass", idle(taps))


@pytest.mark.slow
def test_nothing_is_named_once_every_expert_is_reached(routed):
    assert "experts" not in api.verify(routed[1], engine="torch").headline
