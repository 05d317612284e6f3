"""The code hashes, the import contract and the pipelines must agree on the code of each check."""

import re
import tomllib
from typing import get_args

import pytest
import yaml

from logitproof.cli.composition import AnyCheck
from logitproof.cli.project import write_code_hashes
from logitproof.evidence.identity import UPPER_LAYERS, code_paths, identify_code
from logitproof.locations import CHECKOUT, PACKAGE, PROJECT_TEMPLATE

CHECKS = {
    name: kind.model_construct(name=name)
    for kind in get_args(AnyCheck)
    for name in get_args(kind.model_fields["name"].annotation)
}
SWEEPS_AND_STEERING = {"ablate", "calibrate"}
CONTRACT = {"corrupt", "plant", "census", "prove"}
EVERY_STAGE = {"fetch", "convert", "verify", "parity", "quantize", "quality", *SWEEPS_AND_STEERING, *CONTRACT}


def stages(folder):
    """Each stage that runs a check, with that check's package and the stage's dependencies."""
    for name, stage in yaml.safe_load((folder / "dvc.yaml").read_text())["stages"].items():
        body = stage.get("do", stage)
        if named := re.search(r" check=(\S+)", body["cmd"]):
            checks = stage["foreach"] if named[1] == "${item}" else [named[1]]
            (package,) = {CHECKS[check].package for check in checks}
            yield name, package, body["deps"]


@pytest.mark.parametrize("package", sorted({check.package for check in CHECKS.values()}))
def test_a_code_hash_covers_what_the_import_contract_allows(package):
    contracts = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    (order,) = (contract["layers"] for contract in contracts if contract["type"] == "layers")
    assert tuple(order[: len(UPPER_LAYERS)]) == UPPER_LAYERS
    layers = [layer.split(" | ") for layer in order]
    (own,) = (number for number, names in enumerate(layers) if package in names)
    allowed = {package, "__init__", *(name for names in layers[own + 1 :] for name in names)}
    assert {path.stem for path in code_paths(package) if path.parent == PACKAGE} == allowed


@pytest.mark.parametrize(
    ("folder", "count"), [(CHECKOUT, len(EVERY_STAGE)), (PROJECT_TEMPLATE, 9)], ids=["ours", "init"]
)
def test_each_stage_depends_on_the_hash_of_its_check_and_on_no_other_code(cli, tmp_path, folder, count):
    assert cli("code-hashes", tmp_path).exit_code == 0
    found = list(stages(folder))
    assert len(found) == count
    for name, package, dependencies in found:
        code = [path for path in dependencies if path.startswith(("results/code", "src"))]
        assert code == [f"results/code/{package}"], name
        assert (tmp_path / package).read_text().strip() == identify_code(package).sha256


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edited", "rerun"),
    [
        ("cli/commands.py", set()),
        ("report/html.py", CONTRACT),
        ("evidence/store.py", CONTRACT),
        ("steering/calibrate.py", {"calibrate", *CONTRACT}),
        ("ablation/sweep/engine.py", SWEEPS_AND_STEERING | CONTRACT),
        ("evidence/resolve.py", EVERY_STAGE),
        ("graph/numpy_ops.py", EVERY_STAGE),
        ("graph/torch_ops.py", EVERY_STAGE),
    ],
)
def test_an_edit_reruns_the_stages_whose_code_hash_it_changes(tmp_path, edit_code, edited, rerun):
    def hashes():
        write_code_hashes(tmp_path / "code")
        return {name: (tmp_path / "code" / package).read_text() for name, package, _ in stages(CHECKOUT)}

    before = hashes()
    edit_code(edited)
    assert {name for name, after in hashes().items() if after != before[name]} == rerun
