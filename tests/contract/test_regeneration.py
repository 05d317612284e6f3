import subprocess
import sysconfig

import pytest

from logitproof.contract import regeneration
from logitproof.locations import CHECKOUT


def test_two_processes_agree(run_check):
    assert run_check("deterministic_regeneration").verdict == "pass"


def test_fails_when_the_order_of_a_set_reaches_the_file(monkeypatch, assert_broken):
    script = (
        "import sys, pathlib; from logitproof.contract import bundle\n"
        "from logitproof.model.model import NativeModel as Model\n"
        "real = Model.stored_weights\n"
        "Model.stored_weights = lambda self: {name: real(self)[name] for name in set(real(self))}\n"
        "bundle.write_bundle(pathlib.Path(sys.argv[1]))"
    )
    monkeypatch.setattr(regeneration, "_COMMAND", ("-c", script))
    assert_broken("deterministic_regeneration", "model.gguf has the same hash")


@pytest.mark.slow
@pytest.mark.parametrize(("edit", "verdict"), [("1 + np.exp(-x)", "pass"), ("1.001 + np.exp(-x)", "fail")])
def test_the_clean_room_runs_the_wheels_code(monkeypatch, run_check, edit, verdict):
    """The pipeline installs every dependency too. Borrowing this environment's keeps the test short."""

    def install(python, wheel, constraints):
        assert constraints == CHECKOUT / "constraints.txt"
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", wheel], check=True)
        (site,) = python.parents[1].glob("lib/*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        operators = site / "logitproof" / "graph" / "numpy_ops.py"
        operators.write_text(operators.read_text().replace("1 + np.exp(-x)", edit))

    monkeypatch.setattr(regeneration, "install", install)
    result = run_check("independent_reproduction")
    assert result.verdict == verdict
    assert any("trace.safetensors" in line for line in result.summary) == (verdict == "fail")


def test_without_a_checkout_it_is_no_pass(monkeypatch, run_check):
    monkeypatch.setattr(regeneration, "CHECKOUT", None)
    assert run_check("independent_reproduction").verdict == "inconclusive"
