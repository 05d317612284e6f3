"""Plants a fault of each cause in transformers, and has `verify` name it from the trace."""

from functools import partial
from random import Random

import pytest

from logitproof import api
from logitproof.contract.planting import in_calls, in_engines
from logitproof.contract.planting.bench import TOKENS, Bench
from logitproof.engines.probes import spread_ids
from logitproof.formats.traces import write_trace
from logitproof.model.model import open_model
from tests.tiny import quick_only

PLANTERS = dict(reversed([*in_engines.plants.values(), *in_calls.plants.values()]))
# Other quick tests find the remaining causes.
QUICK = "attention_scale expert_order gqa_mapping kv_swap position_offset rope_precision rotary_dim router softcap"
FAMILIES = ("qwen2", "qwen3_moe", "gemma2", "phi3", "gpt_neox", "llama", "gpt_oss", "gpt2")


@pytest.mark.parametrize("cause", quick_only(sorted(PLANTERS), *QUICK.split(), "tensor_swapped"))
def test_each_cause_is_named_in_a_trace(tmp_path, made_once, family_checkpoint, cause):
    kind = "q4_0" if cause == "block_layout" else "f32"
    for family in FAMILIES:
        source = family_checkpoint(family)
        file = made_once(f"{family}/{kind}.gguf", partial(api.convert, source, type=kind))
        bench = Bench(open_model(source), open_model(file), Random(0))
        with bench.patches:
            if PLANTERS[cause](bench) is not None:
                token_ids = spread_ids(bench.source.extent.vocab_size, TOKENS)
                write_trace(tmp_path / "t.npz", token_ids, bench.engine.trace(token_ids), **bench.declared)
                break
    found = api.verify(file, engine=tmp_path / "t.npz").findings
    assert [(each.blame, each.cause) for each in found] == [("engine", cause)]
