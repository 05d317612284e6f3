import json
import re

import numpy as np
import pytest

from logitproof.contract.fixtures import vocabulary_file
from logitproof.contract.malformed_cases import cases, control
from logitproof.evidence.resolve import resolve_name
from logitproof.model.model import open_model
from tests.tiny import TEMPLATE, make_tokenizer, rewrite_gguf


def test_describes_a_file(cli, converted):
    report = json.loads(cli("inspect", converted("q8_0"), "--json").stdout)
    assert (report["runnable"], len(report["tensors"]), report["metadata"]["llama.block_count"]) == (True, 21, 2)
    assert report["bytes_by_type"] == {"Q8_0": (report["parameters"] - 5 * 64) // 32 * 34, "F32": 5 * 64 * 4}
    text = cli("inspect", converted("q8_0")).stdout
    assert "Can be run." in text
    assert re.search(r"blk.1.ffn_down.weight +Q8_0 +64 x 96 +6,528", text)


@pytest.mark.parametrize(
    ("keys", "tensors", "reason"),
    [
        ({"general.architecture": "x\x1b[2J", "a\x1b[2J": float("nan")}, {}, "unsupported architecture"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, "RoPE scaling is 'dynamic'"),
        ({"llama.attention.head_count": [4, 2]}, {}, "differs from block to block"),
        ({}, {"blk.0.ffn_up.weight": None, "blk.0.ffn_up_exps.weight": np.ones((2, 96, 64))}, "ffn_up_exps"),
    ],
)
def test_a_valid_file_that_cannot_be_run_says_why(cli, tmp_path, converted, keys, tensors, reason):
    path = rewrite_gguf(converted(), tmp_path / "m", keys, tensors)
    done = cli("inspect", path, "--json")
    report = json.loads(done.stdout, parse_constant=pytest.fail)
    assert (done.exit_code, report["runnable"]) == (0, False)
    assert reason in report["reason"]
    assert "\x1b" not in cli("inspect", path).stdout


def test_a_vocabulary_alone_opens(cli, tmp_path, checkpoint):
    vocabulary_file(open_model(checkpoint), tmp_path / "v")
    assert "Cannot be run: this file holds no weights" in cli("inspect", tmp_path / "v").stdout


@pytest.mark.slow
@pytest.mark.parametrize("command", [["inspect"], ["verify", "--engine", "torch"]])
def test_a_malformed_file_gets_exit_2_with_its_field_and_offset_and_a_contradiction_a_finding(cli, tmp_path, command):
    for case in cases(control(resolve_name("synthetic").model)):
        (tmp_path / "m.gguf").write_bytes(case.data)
        done = cli(*command, tmp_path / "m.gguf")
        if case.stage == "model" and command[0] == "verify":
            assert (done.exit_code, "The file is wrong. Cause: metadata." in done.stdout) == (1, True), case.name
            continue
        assert done.exit_code == 2, case.name
        assert re.fullmatch(r"error: .*m\.gguf: .+ at byte \d+: .+\n", done.stderr), case.name
        assert re.search(case.message, done.stderr), case.name


def test_a_file_is_labelled_by_its_declared_type_and_not_by_its_commonest(cli, report, converted, ids_file):
    path = converted("q4_k_m")
    described = report("inspect", path)
    assert (described["file_type"], next(iter(described["bytes_by_type"]))) == ("Q4_K_M", "Q5_0")
    run_id = report("verify", path, "--engine", "numpy", "--prompts", ids_file)["run_id"]
    assert "q4_k_m.gguf q4_k_m numpy" in next(line for line in cli("runs").stdout.splitlines() if run_id[:8] in line)


def test_the_stop_tokens_are_spelled_out_and_the_template_is_printed_whole(cli, report, tmp_path, converted):
    template = TEMPLATE + "\t{# " + "é" * 200 + " #}"
    path = rewrite_gguf(converted(), tmp_path / "m.gguf", {"tokenizer.chat_template": template})
    token = make_tokenizer().token_to_id("<|im_end|>")
    assert f"'<|im_end|>' ({token})" in cli("inspect", path).stdout.split("stops generating at")[1].splitlines()[0]
    assert {"id": token, "text": "<|im_end|>"} in report("inspect", path)["stop_tokens"]
    assert cli("inspect", path, "--template").stdout == template
    rewrite_gguf(converted(), path, {"tokenizer.chat_template": None})
    assert "has no chat template" in cli("inspect", path, "--template").stderr
