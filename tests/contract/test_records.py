from dataclasses import replace

import pytest

from logitproof.contract import records
from logitproof.evidence import identity, runs


@pytest.mark.slow
@pytest.mark.parametrize("name", ["artifact_schema_complete", "provenance_complete"])
def test_passes(run_check, name):
    assert run_check(name).verdict == "pass"


@pytest.mark.parametrize(
    ("spoil", "claim"),
    [
        (lambda listed: listed[:-1], "tensors of model.gguf are listed"),
        (lambda listed: [each.model_copy(update={"strides": each.strides[::-1]}) for each in listed], "is as listed"),
    ],
)
def test_schema_fails_on_a_wrong_list(monkeypatch, assert_broken, spoil, claim):
    real = identity.tensor_records
    monkeypatch.setattr(identity, "tensor_records", lambda path: real(path) and spoil(real(path)))
    assert_broken("artifact_schema_complete", claim)


def test_schema_fails_when_reloading_validates_nothing(monkeypatch, assert_broken):
    real, first = records.read_bundle, []
    monkeypatch.setattr(records, "read_bundle", lambda folder: (first or first.append(real(folder)) or first)[0])
    assert_broken("artifact_schema_complete", "is refused as a tensor's sha256")


@pytest.mark.slow
def test_provenance_fails_on_each_gap(monkeypatch, run_check):
    real = runs.describe

    def careless(settings, context):
        job = real(settings, context)
        files = tuple(path for path in job.inputs["model"] if path.name != "tokenizer.json")
        leaked = job.settings | {"from": "/home/someone/.cache/huggingface/hub"}
        return replace(job, origin=None, inputs={"model": files}, settings=leaked, command="logitproof run")

    monkeypatch.setattr(runs, "describe", careless)
    summary = "\n".join(run_check("provenance_complete").summary)
    for claim in ("revision", "licence", "tokenizer.json", "converter command", "absolute path", "hub's cache"):
        assert claim in summary
