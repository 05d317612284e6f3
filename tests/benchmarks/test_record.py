import json

import pytest

from benchmarks.record import Benchmark, run
from logitproof.evidence.database import open_store


@pytest.mark.slow
def test_the_record_reaches_mlflow_with_every_sample(home, tmp_path, capsys):
    def measure(benchmark):
        for value in (3, 1, 8):
            benchmark.sample("work", value, "s")
        benchmark.sample("once", 2, "x")
        benchmark.gate("it is right", True)

    with pytest.raises(SystemExit) as stop:
        run(measure, model="synthetic")
    run_id, client = capsys.readouterr().out.split()[-1], open_store(home)
    assert (stop.value.code, client.get_run(run_id).data.metrics["work"]) == (0, 3)
    client.download_artifacts(run_id, "benchmark.json", str(tmp_path))
    record = json.loads((tmp_path / "benchmark.json").read_text())
    assert record["series"]["work"].items() >= {"samples": [3, 1, 8], "median": 3, "min": 1, "max": 8}.items()
    assert (record["series"]["once"]["stdev"], record["procedure"]) == (None, None)
    assert [file["name"] for file in record["model"]] == ["config.json", "model.safetensors"]
    assert record["hardware"]["usable_cores"] >= 1
    assert "numpy" in record["software"]["packages"]


def test_a_gate_must_exist_and_hold_every_time():
    benchmark = Benchmark()
    assert benchmark.result("x", None).verdict == "inconclusive"
    benchmark.gate("it is right", False)
    benchmark.gate("it is right", True)
    assert benchmark.result("x", None).verdict == "fail"
