import json
import re

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from benchmarks.peers import patching_hooks
from logitproof import api
from logitproof.ablation.explain import explain
from logitproof.errors import InputError
from logitproof.evidence.changes import changes
from logitproof.evidence.manifest import Manifest
from logitproof.evidence.resolve import resolve_name
from logitproof.locations import CHECKOUT
from logitproof.model.model import open_model
from logitproof.model.source_tokenizer import source_tokenizer
from tests.plain_ablation import plain_effects, task_of
from tests.tiny import TOKEN_IDS, write_checkpoint, write_jsonl

RECORD = {"text": "the ferry is in the", "answer": " the", "wrong_answer": 9, "counterfactual": "the ferry in is the"}
# The heads of the circuit in Wang et al., arXiv 2211.00593, figure 2.
CIRCUIT = {
    0: (1, 10), 2: (2,), 3: (0,), 4: (11,), 5: (5, 8, 9), 6: (9,), 7: (3, 9), 8: (6, 10), 9: (0, 6, 7, 9),
    10: (0, 1, 2, 6, 7, 10), 11: (2, 9, 10),
}  # fmt: skip


def write_task(path, task):
    return write_jsonl(
        path,
        *(
            {"token_ids": ids, "counterfactual": other, "answer": answer, "wrong_answer": wrong_answer}
            for ids, other, (answer, wrong_answer) in zip(task.prompts, task.counterfactuals, task.answers, strict=True)
        ),
    )


@pytest.mark.parametrize("positions", [None, "all"])
def test_answers_rank_by_the_size_of_a_signed_change(tmp_path, checkpoint, positions):
    task = task_of([TOKEN_IDS[:9], TOKEN_IDS[9:13]], "patch", positions or "last")
    options = {"prompts": write_task(tmp_path / "p.jsonl", task), "folder": tmp_path / "result"}
    result = api.ablate(checkpoint, components="head", ablation="patch", positions=positions, **options)
    rows = result.details["components"]
    expected = plain_effects(open_model(checkpoint), task, names := [row["name"] for row in rows])
    effects = expected["logit_diff_change"].mean(axis=1)
    assert effects.min() < 0 < effects.max()
    assert [row["logit_diff_change"] for row in rows] == pytest.approx(effects, abs=1e-4)
    assert [row["kl"] for row in rows] == pytest.approx(expected["kl"].mean(axis=1), rel=1e-3, abs=1e-6)
    assert rows[0]["logit_diff_change_interval"] == pytest.approx(sorted(expected["logit_diff_change"][0]), abs=1e-4)
    assert [line[0] for line in result.table[1:]] == [names[at] for at in np.argsort(-abs(effects))]
    assert result.metrics["logit_diff"] == pytest.approx(expected["logit_diff"].mean(), abs=1e-4)
    explained = explain(tmp_path / "result", result, 1, None, 1).details["components"][0]
    best = abs(expected["logit_diff_change"][:, 1]).argmax()
    assert (explained["name"], explained["kl"]) == (names[best], pytest.approx(expected["kl"][best, -1], rel=1e-3))
    if positions is None:
        with pytest.raises(InputError, match="only each prompt's last position"):
            explain(tmp_path / "result", result, 1, 0, 1)


def test_texts_and_chats_become_the_tokens_that_are_recorded(tmp_path, checkpoint):
    chat = {
        "messages": [{"role": "user", "content": "xq"}],
        "counterfactual": [{"role": "user", "content": "qx"}],
    }
    prompts = write_jsonl(tmp_path / "p.jsonl", RECORD, RECORD | {"text": None} | chat)
    api.ablate(checkpoint, components="blk.0", ablation="patch", prompts=prompts, folder=tmp_path / "result")
    text, chat = json.loads((tmp_path / "result" / "prompts.json").read_text())
    tokenizer = source_tokenizer(open_model(checkpoint))
    assert (tokenizer.decode(text["answer_id"]), text["wrong_answer_id"]) == (" the", 9)
    assert text["counterfactual_ids"] == tokenizer.encode(RECORD["counterfactual"], add_special=True)
    assert tokenizer.vocabulary.spell(chat["counterfactual_ids"]) == chat["rendered"].replace("xq", "qx")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": " the the"}, "the answer ' the the' must be one token, but is 2: ' the' ' the'"),
        (
            {"counterfactual": "the the"},
            r"as many tokens as the prompt. It has \d: .*' the'. The prompt has \d+: .*' the'$",
        ),
        ({"counterfactual": None}, "needs a counterfactual"),
        ({"token_ids": [4, 5], "text": None, "counterfactual": [4, 10**6]}, "counterfactual has token 1000000"),
        ({"counterfactual": 7}, "counterfactual: text: Input should be a valid string"),
        ({"answer": None, "wrong_answer": None}, "this one needs them too"),
        ({"wrong_answer": None}, "go together"),
        ({"wrong_answer": " the"}, "the same token, ' the'"),
        ({"answer": 10**6}, "outside the vocabulary"),
        ({"answer": True}, "as its text or as its id"),
    ],
)
def test_a_record_that_cannot_be_measured_is_refused_with_its_line(tmp_path, checkpoint, change, message):
    with pytest.raises(InputError, match=rf"p\.jsonl, line 2\b.*{message}"):
        api.ablate(checkpoint, ablation="patch", prompts=write_jsonl(tmp_path / "p.jsonl", RECORD, RECORD | change))


def test_an_answer_is_tokenized_as_it_follows_its_prompt(tmp_path):
    """SentencePiece would put a space before the answer alone, and make another token of it."""
    source, letters = write_checkpoint(tmp_path / "m", tokenizer=False), ["▁", "a", "b", "▁a", "▁b", "▁bb"]
    merges = [("▁", "a"), ("▁", "b"), ("▁b", "b")]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: at for at, x in enumerate(letters)}, merges, byte_fallback=True)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.save(str(source / "tokenizer.json"))
    prompts = write_jsonl(tmp_path / "p.jsonl", {"text": "a", "answer": "b", "wrong_answer": " b"})
    api.ablate(source, components="blk.0", prompts=prompts, folder=tmp_path / "result")
    (record,) = json.loads((tmp_path / "result" / "prompts.json").read_text())
    assert [letters[record[key]] for key in ("answer_id", "wrong_answer_id")] == ["b", "▁b"]
    with pytest.raises(InputError, match="must be one token, but is 2: 'b' 'b'"):
        api.ablate(source, prompts=write_jsonl(prompts, {"text": "a", "answer": "bb", "wrong_answer": " b"}))


def test_diff_compares_the_signed_effects_of_two_tasks(tmp_path, checkpoint):
    stored = []
    for name, wrong_answer in (("before", 9), ("after", 10)):
        prompts = write_jsonl(tmp_path / "p.jsonl", RECORD | {"wrong_answer": wrong_answer})
        result = api.ablate(checkpoint, components="head", prompts=prompts, folder=tmp_path / name)
        stored.append((Manifest.model_validate_json((tmp_path / name / "manifest.json").read_bytes()), result))
    rows = changes(*stored).details["ranks"]
    assert all(row["kl_before"] == row["kl_after"] and not row["value_held"] for row in rows)
    assert [row["name"] for row in sorted(rows, key=lambda row: row["rank_after"])] == [x[0] for x in result.table[1:]]


def test_an_encoder_has_no_last_prediction(family_checkpoint, ids_file):
    with pytest.raises(InputError, match="an encoder predicts no token"):
        api.ablate(family_checkpoint("bert"), positions="last", prompts=ids_file)


@pytest.mark.slow
def test_the_manuals_example_finds_gpt2s_circuit_and_equals_hooks():
    prompts, name = CHECKOUT / "examples" / "indirect_objects.jsonl", "openai-community/gpt2"
    result = api.ablate(name, components="head", ablation="patch", top=15, prompts=prompts)
    found = [tuple(map(int, re.findall(r"\d+", line[0]))) for line in result.table[1:]]
    assert sum(head in CIRCUIT.get(layer, ()) for layer, head in found) >= 13
    folder = resolve_name(name).model.path
    tokenizer, groups = transformers.AutoTokenizer.from_pretrained(folder), {}
    for record in map(json.loads, prompts.read_text().splitlines()):
        ids, other, answer, wrong = (
            tokenizer.encode(record[key]) for key in ("text", "counterfactual", "answer", "wrong_answer")
        )
        groups.setdefault(len(ids), []).append((ids, other, answer + wrong))
    by_group = [
        patching_hooks(folder, *map(torch.tensor, zip(*each, strict=True)))(found[:3]) for each in groups.values()
    ]
    expected = np.average(by_group, axis=0, weights=[len(each) for each in groups.values()])
    rows = {row["name"]: row["logit_diff_change"] for row in result.details["components"]}
    assert [rows[line[0]] for line in result.table[1:4]] == pytest.approx(expected, abs=2e-3)
