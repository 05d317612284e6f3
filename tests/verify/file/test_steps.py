"""No setting is listed here by hand: they come from the operators' fields, and from the keys of converted files."""

from dataclasses import fields, replace
from typing import Literal, get_args, get_origin, get_type_hints

import numpy as np
import pytest

from logitproof import api
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.engines.probes import Probes
from logitproof.errors import InputError
from logitproof.families import MODEL_TYPES
from logitproof.families.gguf_keys import cause_of
from logitproof.formats.gguf_reader import read_gguf
from logitproof.graph.numpy_ops import TABLE
from logitproof.model.model import open_model
from logitproof.model.subject import Subject
from logitproof.results.causes import CAUSES
from logitproof.verify.file.leg import compare_stored
from tests.headlines import verdicts
from tests.tiny import TOKEN_IDS, keys_of, rewrite_gguf

pytestmark = pytest.mark.slow

# These are named after RoPE's scaling, but one switches Granite's RoPE off and the other scales DeepSeek's scores.
MISLEADING_KEYS = ("rope.scaling.finetuned", "rope.scaling.yarn_log_multiplier")
SETTINGS = [(kind, each) for kind in TABLE for each in fields(kind) if each.compare]


def another(value, hint=None):
    if get_origin(hint) is Literal:
        return next(each for each in get_args(hint) if each != value)
    if isinstance(value, tuple | list):
        return type(value)([*value[:-1], another(value[-1])] if value else [2.0])
    if isinstance(value, bool):
        return not value
    return (value or 1) * 1.001 if isinstance(value, float) else (value or 2) + 1


def output_of(model):
    return NumpyBackend(model).trace(TOKEN_IDS, [model.graph.output])[model.graph.output]


@pytest.fixture(scope="module")
def converted_families(tmp_path_factory, family_checkpoint):
    folder = tmp_path_factory.mktemp("families")
    for model_type in MODEL_TYPES:
        api.convert(family_checkpoint(model_type), folder / f"{model_type}.gguf")
    return {each: (open_model(family_checkpoint(each)), open_model(folder / f"{each}.gguf")) for each in MODEL_TYPES}


@pytest.mark.parametrize(("kind", "setting"), SETTINGS, ids=[f"{kind.__name__}.{each.name}" for kind, each in SETTINGS])
def test_the_file_leg_finds_each_setting_of_each_operator(converted_families, kind, setting):
    source, file, step = next(
        (source, file, step)
        for source, file in converted_families.values()
        for step in reversed(file.graph.steps)
        if type(step.op) is kind
    )
    value = another(getattr(step.op, setting.name), get_type_hints(kind)[setting.name])
    changed = file.with_ops({step.tap: replace(step.op, **{setting.name: value})})
    (fault,) = compare_stored(Subject("m", changed, source, None, None), Probes([], {"ids": TOKEN_IDS})).faults
    assert (fault.finding.tap, fault.finding.cause, fault.finding.blame) == (
        step.tap,
        setting.metadata["cause"],
        "file",
    )
    assert not fault.warning
    assert fault.finding.cause in CAUSES
    assert source.with_ops(fault.ops).graph == changed.graph


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_each_key_that_changes_the_logits_is_found_and_its_remedy_mends_it(
    tmp_path, converted_families, ids_file, model_type
):
    source, file = converted_families[model_type]
    sound, found = output_of(file), 0
    for key, field in read_gguf(file.path).fields.items():
        if not key.startswith(f"{file.family.architecture}.") or isinstance(value := field.value, str):
            continue
        changed = replace(field, value=value * 1.5 if type(value) is float else another(value))
        path = rewrite_gguf(file.path, tmp_path / "m.gguf", {key: changed if value != [] else changed.value})
        try:
            logits = output_of(open_model(path))
        except InputError:
            continue
        if not np.array_equal(logits, sound):
            result = api.verify(path, source=source.path, engine="none", prompts=ids_file)
            assert verdicts(result) == "engine: not checked; file: fail", key
            if not key.endswith(MISLEADING_KEYS):
                assert cause_of(key) in ("metadata", *(each.cause for each in result.findings)), key
            changes = {name: each for one in result.findings for name, each in keys_of(one.remedy).items()}
            assert np.allclose(
                output_of(open_model(rewrite_gguf(path, tmp_path / "mended.gguf", changes))),
                sound,
                atol=1e-5,
            ), key
            found += 1
    assert found
