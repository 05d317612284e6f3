"""Times a replayed `verify` of SmolLM2-135M, as a whole command, in a store of one run and in one of 10,000.

The others are copies of that run's rows, with all its tags, parameters and metrics, under other ids and keys.
"""

import json
import os
import sqlite3
import tempfile
import uuid
from contextlib import closing
from pathlib import Path

from benchmarks.record import Benchmark, run
from logitproof.evidence.database import DATABASE
from logitproof.evidence.resolve import resolve_name
from logitproof.publish.convert import convert


def multiply(database: Path, run_id: str, copies: int) -> None:
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("CREATE TEMP TABLE copies (id)")
        connection.executemany("INSERT INTO copies VALUES (?)", [(uuid.uuid4().hex,) for _ in range(copies)])
        for table in ("runs", "tags", "params", "latest_metrics", "metrics"):
            columns = [row[1] for row in connection.execute(f"PRAGMA table_info({table})")]
            chosen = ", ".join("copies.id" if column == "run_uuid" else f'"{column}"' for column in columns)
            connection.execute(f"INSERT INTO {table} SELECT {chosen} FROM {table}, copies WHERE run_uuid = ?", [run_id])
        connection.execute("UPDATE tags SET value = run_uuid WHERE key = 'key' AND run_uuid != ?", [run_id])


def measure(benchmark: Benchmark) -> None:
    source = resolve_name("smollm2-135m").model
    with tempfile.TemporaryDirectory() as folder:
        convert(source, path := Path(folder, "m.gguf"), "f32")

        def verify(name: str) -> dict[str, object]:
            environment = os.environ | {"LOGITPROOF_HOME": folder}
            return json.loads(
                benchmark.command(name, "verify", path, "--source", source.path, "--json", env=environment).stdout
            )

        first = verify("computed")
        for name, copies in (("replay_of_1", 0), ("replay_of_10000", 9999)):
            multiply(Path(folder, DATABASE), str(first["run_id"]), copies)
            for _ in range(5):
                benchmark.gate("the replay is the first run", verify(name) == first | {"replayed": True})


if __name__ == "__main__":
    run(measure, model="smollm2-135m")
