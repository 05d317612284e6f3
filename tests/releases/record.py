"""Records a release into its folder. README.md says how to run it."""

import dataclasses
import io
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir, closing, contextmanager
from importlib import import_module
from pathlib import Path
from random import Random

import gguf

from logitproof import api
from tests.releases import surface, values
from tests.releases.models import FAMILIES, write_model
from tests.releases.questions import FIRST, RELEASES
from tests.releases.surface import answer, logitproof

CHECKOUT = Path(api.__file__).parents[3]


@contextmanager
def workspace():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ["LOGITPROOF_HOME"] = folder
        yield Path(folder).resolve()


def record_workspace(release):
    with workspace() as folder:
        surface.write_inputs(folder)
        inputs, run_ids = set(folder.rglob("*")), {}
        for name, line in release.stored.items():
            if name == "withdrawn":
                _write_files()
            code, report = answer(line)
            assert code == (name == "withdrawn"), report
            run_ids[name] = report["run_id"]
        assert answer("invalidate {withdrawn} --reason 'the wrong file'", **run_ids)[0] == 0
        _hide_the_folder(folder, f"/release{release.number}")
        made = [path for path in sorted(folder.rglob("*")) if path not in inputs and path.is_file()]
        _pack(release, folder, [path for path in made if not path.is_symlink() and path.suffix != ".lock"])
    return run_ids


def _write_files():
    shutil.copy("model.gguf", "wrong.gguf")
    gguf.GGUFReader("wrong.gguf", "r+").fields["llama.rope.freq_base"].parts[-1][0] = 1e4
    api.trace("model.gguf", "trace.npz", prompts="prompts.txt")
    api.ablate("model.gguf", components="layer", prompts="prompts.txt", ablation="mean", folder="result")
    api.calibrate("model.gguf", "vector.gguf", positive="positive.txt", negative="negative.txt", layer=1)


def _hide_the_folder(folder, other):
    """MLflow stores absolute paths. With another in their place, the store is one that was moved."""
    with closing(sqlite3.connect(folder / "mlruns" / "mlflow.db", isolation_level=None)) as database:
        for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
            database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", [str(folder), other])
        database.execute("VACUUM")


def _pack(release, folder, paths):
    private = [
        f"{place}/".encode() for place in (folder.parent, CHECKOUT, release.folder.parents[2], Path.home(), sys.prefix)
    ]
    with tarfile.open(release.folder / "workspace.tar.xz", "w:xz") as archive:
        for path in paths:
            content, member = path.read_bytes(), tarfile.TarInfo(path.relative_to(folder).as_posix())
            assert not [place for place in private if place in content], path
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def record_answers(release, run_ids):
    answers = {}
    for name, line in (release.reading | release.computing).items():
        with workspace() as folder:
            surface.unpack(release, folder)
            code, report = answer(line, **run_ids)
            assert ("error" in report) == name.startswith("bad "), report
            answers[name] = {"exit_code": code, "json": surface.promised(report, stored=name in release.reading)}
    return answers


def record_surface(release):
    listed = re.findall(r"^  ([a-z]+)  ", logitproof("--help")[1].partition("Commands:")[2], re.M)
    groups = [path for group in ("model", "backend", "check") for path in (CHECKOUT / "conf" / group).glob("*.yaml")]
    choices = sorted(f"{path.parent.name}={path.stem}" for path in groups)
    functions = [name for name in api.__all__ if name.islower()]
    with workspace() as folder:
        subprocess.run([sys.executable, "-m", "logitproof.contract.bundle", folder], check=True)
        bundle = json.loads((folder / "bundle.json").read_bytes())
        return {
            # The help of `run` is Hydra's, and `gate` is not listed.
            "commands": {name: surface.parameters_of(name) for name in (*listed, "gate") if name != "run"},
            "settings": {each: _settings_of(each) for each in choices},
            "causes": list(import_module(release.causes_module).CAUSES),
            "names": api.__all__,
            "signatures": {name: surface.signature_of(name) for name in (*functions, "Model.tokenize", "Model.trace")},
            "result": [name for name in vars(api.Result) if not name.startswith("_")],
            "finding": [field.name for field in dataclasses.fields(api.Finding)],
            "bundle": {
                file["name"]: {each["name"]: each["shape"] for each in file["tensors"] or ()}
                for file in bundle["files"]
            },
        }


def _settings_of(choice):
    config, group = surface.composed(choice), choice.partition("=")[0]
    plain = [key for key, value in config[group].items() if not isinstance(value, dict)]
    return {
        "defaults": {key: value for key, value in config.items() if key == group or not isinstance(value, dict)},
        "overridable": [key for key in plain if logitproof("run", choice, f"{group}.{key}=x", "--cfg", "job")[0] == 0],
    }


def record_values(family):
    with workspace() as folder:
        source = write_model(folder / "source", family)
        taps = api.open_model(source).taps
        edited = [tap for tap in taps if tap.startswith("blk.0.") or not tap.startswith("blk.")]
        return {
            "taps": values.tap_values(source, "numpy", taps),
            "edits": values.edit_effects(source, "numpy", edited),
            **{ablation: values.sweep_values(source, ablation) for ablation in ("zero", "mean")},
        }


def record_taps():
    """For every family, a config and the names of its taps."""
    from logitproof.contract.planting.checkpoints import write_checkpoint
    from logitproof.contract.planting.configs import random_config
    from logitproof.families import MODEL_TYPES

    families = {}
    with workspace() as folder:
        for family in MODEL_TYPES:
            config = random_config(family, Random(0))
            taps = api.open_model(write_checkpoint(folder / family, config, seed=0)).taps
            families[family] = {"config": config, "taps": " ".join(taps)}
    return families


def _write(release, name, value, depth):
    (release.folder / f"{name}.json").write_text(_laid_out(value, depth) + "\n")


def _laid_out(value, depth, indent=""):
    """JSON with one line for each entry down to `depth`."""
    if not (depth and isinstance(value, dict) and value):
        return json.dumps(value)
    lines = [f"{indent} {json.dumps(key)}: {_laid_out(item, depth - 1, indent + ' ')}" for key, item in value.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def main():
    state = subprocess.check_output(["git", "describe", "--always", "--dirty", "--exclude=*"], cwd=CHECKOUT, text=True)
    release = next((each for each in RELEASES if state.startswith(each.commit)), None)
    if release is None or "dirty" in state:
        sys.exit(f"logitproof comes from {CHECKOUT}, which is not a clean checkout of a release")
    run_ids = record_workspace(release)
    _write(release, "answers", {"run_ids": run_ids, "answers": record_answers(release, run_ids)}, depth=4)
    _write(release, "surface", record_surface(release), depth=3)
    if release is FIRST:
        computed = json.dumps({family: record_values(family) for family in FAMILIES})
        _write(release, "values", json.loads(computed, parse_float=lambda text: float(f"{float(text):.8g}")), depth=3)
    else:
        _write(release, "taps", record_taps(), depth=2)


if __name__ == "__main__":
    main()
