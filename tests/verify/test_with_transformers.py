import numpy as np
import pytest

from logitproof import api
from logitproof.contract.census.generation import write_pairs
from tests.tiny import places, rewrite_gguf

pytestmark = pytest.mark.slow
SOUND, WITHOUT_POOLER = "XLMRobertaForSequenceClassification", "BertForSequenceClassification"


@pytest.fixture(scope="module")
def rerankers(made_once):
    return made_once("rerankers", lambda folder: folder.mkdir() or write_pairs(folder, [SOUND, WITHOUT_POOLER]))


def test_a_reranker_is_judged_on_its_score_and_its_classifier(tmp_path, rerankers, ids_file):
    result = api.verify(rerankers / f"{SOUND}-Q8_0.gguf", source=rerankers / SOUND, prompts=ids_file)
    assert (result.verdict, result.details["pairs"]["the result"]) == ("pass", "pooled")
    damaged = rewrite_gguf(rerankers / f"{SOUND}.gguf", tmp_path / "m.gguf", tensors={"cls.weight": np.zeros_like})
    assert api.verify(damaged, source=rerankers / SOUND, prompts=ids_file).verdict == "fail"


def test_a_pooler_that_the_converter_drops_is_named(rerankers, ids_file):
    result = api.verify(rerankers / f"{WITHOUT_POOLER}.gguf", source=rerankers / WITHOUT_POOLER, prompts=ids_file)
    assert places(result) == [("file", "tensor_missing", "pooled")]
    assert "bert.pooler.dense" in result.findings[0].detail
