import pytest

from logitproof.check import Context
from logitproof.cli.composition import compose_contract_check
from logitproof.evidence.resolve import resolve, resolve_name
from logitproof.families.transforms import PairNeighbours


@pytest.fixture
def run_check():
    """Runs a check on its own model, or on a small checkpoint that stands in for the real one."""

    def run(name, checkpoint=None):
        settings = compose_contract_check(name)
        stand_in = checkpoint and Context(resolve_name(str(checkpoint)), settings.backend, settings.model.type)
        return settings.check.run(stand_in or resolve(settings))

    return run


@pytest.fixture
def assert_broken(run_check):
    def check(name, claim, checkpoint=None):
        result = run_check(name, checkpoint)
        assert result.verdict == "fail"
        assert any(claim in line for line in result.summary), result.summary

    return check


@pytest.fixture
def forget_to_permute(monkeypatch):
    """Makes the converter leave Q and K in source order."""
    return lambda: monkeypatch.setattr(PairNeighbours, "apply", lambda self, weight: weight)
