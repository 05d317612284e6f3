import shutil
from pathlib import Path

import pytest

from logitproof import api
from logitproof.ablation.task import Task
from logitproof.evidence.store import Store
from logitproof.model.model import open_model
from tests.plain_ablation import plain_effects
from tests.tiny import TOKEN_IDS, write_checkpoint, write_jsonl


def states(report):
    return {run["run_id"]: run["state"] for run in report("runs")["runs"]}


def test_an_imported_sweep_explains_a_token_without_the_model(cli, report, fresh, checkpoint):
    source, prompts = shutil.copytree(checkpoint, fresh / "m"), [TOKEN_IDS[:9], TOKEN_IDS[9:13]]
    file = write_jsonl(fresh / "p.jsonl", *({"token_ids": ids} for ids in prompts))
    names = [row["name"] for row in api.ablate(source, prompts=file, folder="far").details["components"]]
    shutil.rmtree(source)
    run_id = report("import", "far")["run_id"]
    assert report("import", "far")["run_id"] == run_id
    assert report("ablate", checkpoint, "--prompts", file)["run_id"] == run_id

    expected = dict(
        zip(names, plain_effects(open_model(checkpoint), Task(prompts), names)["kl"][:, 9 + 2], strict=True)
    )
    for name in (run_id, run_id[:8], "far"):
        answer = report("explain", name, "--prompt", 1, "--position", 2)
        assert [row["name"] for row in answer["components"]] == sorted(expected, key=expected.get, reverse=True)
        assert {row["name"]: row["kl"] for row in answer["components"]} == pytest.approx(expected, rel=1e-3)
        assert answer["token"]["id"] == prompts[1][2]
    assert "no position 4" in cli("explain", run_id, "--prompt", 1, "--position", 4).stderr
    assert "no prompt 2" in cli("explain", run_id, "--prompt", 2, "--position", 0).stderr
    assert "no run" in cli("explain", "' OR 1=1", "--prompt", 0, "--position", 0).stderr

    report("invalidate", run_id, "--reason", "wrong")
    assert "invalidated: wrong" in report("explain", run_id, "--prompt", 0, "--position", 0)["summary"][0]
    assert report("import", "far")["run_id"] == run_id
    Path("far", "positions.safetensors").write_bytes(b"other")
    assert "altered" in cli("import", "far").stderr
    assert "not a whole result" in cli("import", fresh).stderr


def test_invalidation_spreads_to_what_read_an_output_and_leaves_the_original_whole(
    report, fresh, checkpoint, converted, ids_file
):
    made = report("convert", checkpoint, "--out", "m.gguf", "--type", "f16")["run_id"]
    traced = report("trace", "m.gguf", "--out", "t.npz", "--prompts", ids_file)["run_id"]
    judged = report("verify", "m.gguf", "--engine", "t.npz")["run_id"]
    apart = report("verify", converted(), "--prompts", ids_file)["run_id"]
    client, reason = Store(fresh).client, "it's <wrong>"
    before = client.get_run(made).data

    planned = report("invalidate", made[:7], "--dry-run")
    assert set(states(report).values()) == {"valid"}
    record = report("invalidate", made, "--reason", reason)
    assert record["invalidated"] == planned["invalidated"]
    assert states(report) == dict.fromkeys([made, traced, judged], "invalidated") | dict.fromkeys(
        [apart, record["run_id"]], "valid"
    )
    after = client.get_run(made).data
    assert (after.metrics, after.params, after.tags["invalidated"]) == (before.metrics, before.params, reason)
    assert client.get_run(judged).info.run_name == "WITHDRAWN: verify m.gguf f16 recorded"
    assert after.tags["invalidated.record"] == record["run_id"]
    assert len(client.search_runs([Store(fresh).experiment], "tags.validity = 'invalid'")) == 3

    again = report("convert", checkpoint, "--out", "m.gguf", "--type", "f16")
    retraced = report("trace", "m.gguf", "--out", "t.npz", "--prompts", ids_file)
    assert not again["replayed"] and not retraced["replayed"]
    linked = report("invalidate", made, "--replacement", again["run_id"])
    assert (linked["reason"], all(each["held"] for each in linked["values"])) == (reason, True)
    assert states(report)[retraced["run_id"]] == "valid"


@pytest.mark.slow
def test_an_earlier_twin_of_a_withdrawn_run_is_not_replayed(report, fresh, checkpoint):
    report("ablate", checkpoint)
    report("invalidate", report("ablate", checkpoint, "--no-replay")["run_id"], "--reason", "wrong")
    assert [report("ablate", checkpoint)["replayed"] for _ in range(2)] == [False, True]


@pytest.mark.slow
def test_selections(cli, report, fresh, checkpoint, family_checkpoint, ids_file):
    models = {"untied": checkpoint, "tied": write_checkpoint(fresh / "tied", tie_word_embeddings=True)}
    models["qwen"] = family_checkpoint("qwen3_moe")
    names = {report("ablate", path, "--prompts", ids_file)["run_id"]: name for name, path in models.items()}
    names[report("convert", checkpoint, "--out", "m.gguf")["run_id"]] = "converted"
    code = report("runs")["runs"][0]["code_sha256"]
    for selection, expected in (
        (["--property", "untied_head", "--check", "ablate"], {"untied", "qwen"}),
        (["--family", "qwen3_moe"], {"qwen"}),
        (["--model", shutil.copytree(checkpoint, fresh / "copy")], {"untied", "converted"}),
        (["--model", "tied"], {"tied"}),
        (["--code", code[:8]], {"converted"}),
    ):
        assert {names[run["run_id"]] for run in report("runs", *selection)["runs"]} == expected
        assert {
            names[run["run_id"]] for run in report("invalidate", *selection, "--dry-run")["invalidated"]
        } == expected
    first = next(iter(names))
    for arguments, message in (
        (["--reason", "x"], "name runs, or select"),
        ([first], "a reason is needed"),
        ([first, "--reason", "x", "--replacement", first], "not itself withdrawn"),
        (["--property", "untied", "--reason", "x"], "unknown property"),
        (["--model", "", "--reason", "x"], "no run matches"),
        (["--code", "0" * 8, "--reason", "x"], "no run matches"),
    ):
        done = cli("invalidate", *arguments)
        assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert set(states(report).values()) == {"valid"}


@pytest.mark.slow
def test_a_new_run_on_the_output_of_a_withdrawn_run_says_so(cli, report, fresh, checkpoint, converted, ids_file):
    convert = ("convert", checkpoint, "--out", "m.gguf", "--type", "f16")
    trace = ("trace", "m.gguf", "--out", "t.npz", "--prompts", ids_file)
    made = report(*convert)["run_id"]
    report("invalidate", made, "--reason", "wrong\nhead")
    expected = [{"run_id": made, "name": "convert source f16", "reason": "wrong\nhead"}]

    traced = report(*trace)
    assert traced["withdrawn_inputs"] == expected
    assert Store(fresh).run(traced["run_id"]).data.tags["withdrawn_inputs"] == made
    assert f"run {made} (convert source f16), which was withdrawn: wrong\\nhead" in cli(*trace).stdout
    assert report("verify", converted(), "--engine", "t.npz")["withdrawn_inputs"] == expected
    assert "withdrawn_inputs" not in report("ablate", checkpoint, "--prompts", ids_file)
    api.ablate("m.gguf", prompts=ids_file, folder="far")
    assert report("import", "far")["withdrawn_inputs"] == expected

    report(*convert)
    assert "withdrawn_inputs" not in report(*trace)
