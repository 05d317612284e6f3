import pytest

from logitproof import api
from tests.headlines import verdicts
from tests.tiny import places, rewrite_gguf, warned, write_checkpoint, write_jsonl

WINDOW = "llama.attention.sliding_window"


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{WINDOW: None}, {}], ids=["as llama.cpp converts it", "as we do"])
def test_a_window_that_llama_cpp_ignores_is_never_the_files_fault(tmp_path, ids_file, keys):
    source = write_checkpoint(tmp_path / "m", model_type="mistral", sliding_window=16)
    api.convert(source, tmp_path / "own.gguf")
    path = rewrite_gguf(tmp_path / "own.gguf", tmp_path / "m.gguf", keys)
    beyond = api.verify(path, source=source, prompts=ids_file)
    assert (verdicts(beyond), places(beyond)) == (
        "engine: fail; file: pass",
        [("engine", "sliding_window", "blk.0.scores")],
    )
    assert "within the window" in beyond.findings[0].remedy
    within = api.verify(path, source=source, prompts=write_jsonl(tmp_path / "p.jsonl", {"token_ids": [*range(16)]}))
    assert (within.verdict, warned(within)) == ("pass", [("engine", "sliding_window")])


def test_a_window_that_llama_cpp_reads_is_the_files(family_checkpoint, verify_own, mended):
    result = verify_own(source := family_checkpoint("gemma2"), {"gemma2.attention.sliding_window": None})
    assert places(result) == [("file", "sliding_window", "blk.0.scores")]
    assert verdicts(mended(result, source, "llamacpp")) == "engine: pass; file: pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("qwen3", {"qwen3.rope.scaling.type": None, "qwen3.rope.scaling.factor": None}),
        ("mistral", {"llama.rope.scaling.factor": None, "llama.rope.scale_linear": 3.0}),
        ("gemma2", {"gemma2.attn_logit_softcapping": None}),
        ("phi3", {"phi3.rope.scaling.attn_factor": None}),
    ],
)
def test_the_remedy_names_every_key_that_must_change(family_checkpoint, verify_own, mended, model_type, keys):
    result = verify_own(source := family_checkpoint(model_type), keys)
    assert verdicts(result) == "engine: not checked; file: fail"
    assert verdicts(mended(result, source, "llamacpp")) == "engine: pass; file: pass"
