from pathlib import Path

from tests.tiny import write_checkpoint


def test_a_checkpoints_vector_steers_its_gguf_and_no_other_model(cli, report, fresh, checkpoint, converted):
    Path("p.txt").write_text("THE TIDE\nA FERRY\nIN WINTER\nTHE OTHER\n")
    Path("n.txt").write_text(Path("p.txt").read_text().lower())
    made = report("calibrate", checkpoint, "--positive", "p.txt", "--negative", "n.txt", "--out", "v.gguf")
    assert [canary["passed"] for canary in made["canaries"]] == [True] * 5

    steer = ("--vector", "v.gguf", "--prompt", "the ${tide}, a=b", "--raw", "--new-tokens", 8)
    idle, strong = (report("steer", converted("q8_0"), *steer, "--alpha", alpha) for alpha in (0, 5))
    assert idle["outputs"]["baseline"] == idle["outputs"]["steered"] == strong["outputs"]["baseline"]
    assert strong["outputs"]["steered"] != strong["outputs"]["baseline"]
    withdrawn = report("invalidate", made["run_id"], "--dry-run")["invalidated"]
    assert {run["run_id"] for run in withdrawn} == {made["run_id"], idle["run_id"], strong["run_id"]}

    other, wide = write_checkpoint(fresh / "other", seed=1), write_checkpoint(fresh / "wide", hidden_size=128)
    for arguments, message in (
        ([other], "for another model, 'source'"),
        ([wide], "for another model: its width"),
        ([checkpoint, "--alpha", "nan"], "finite"),
        ([checkpoint, "--prompt", " "], "the prompt is empty"),
        ([checkpoint, "--prompt", "x" * 99], "more than the model's context"),
        ([checkpoint, "--vector", "absent.gguf"], "no such file"),
    ):
        done = cli("steer", *steer, *arguments)
        assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert "another model" in report("steer", other, *steer, "--any-model")["summary"][0]
