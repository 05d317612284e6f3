import json

import pytest
from typer.testing import CliRunner

from logitproof.cli.commands import app
from logitproof.evidence.store import Store


def report(*arguments):
    return json.loads(CliRunner().invoke(app, [*map(str, arguments), "--json"]).stdout)


@pytest.mark.slow
def test_each_file_has_one_run_under_the_table_and_is_withdrawn_with_it(home, checkpoint, converted):
    command = ("quality", converted("q8_0"), converted("q4_0"), "--source", checkpoint, "--chunks", 3)
    first, again = report(*command), report(*command)
    assert (again["replayed"], again["run_id"]) == (True, first["run_id"])
    store = Store(home)
    experiment = store.run(first["run_id"]).info.experiment_id
    children = store.client.search_runs([experiment], f"tags.mlflow.parentRunId = '{first['run_id']}'")
    found = {run.info.run_name: run.data.metrics["kl"] for run in children}
    assert found == {f"quality {row['name']}": row["kl"] for row in first["files"]}
    withdrawn = report("invalidate", first["run_id"], "--reason", "another text")["invalidated"]
    assert {run["run_id"] for run in withdrawn} == {first["run_id"], *(run.info.run_id for run in children)}
