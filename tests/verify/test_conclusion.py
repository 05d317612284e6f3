import pytest
from pydantic import TypeAdapter

from logitproof import api
from logitproof.engines.probes import Probes
from logitproof.engines.registry import BackendSettings
from logitproof.formats.conf import read_conf
from logitproof.model.generic_family import NO_EXTENT
from logitproof.verify.conclusion import conclude
from logitproof.verify.legs import LegReport, Legs


@pytest.mark.parametrize(
    ("engine", "line"),
    [
        ("llamacpp", "engine: pass; file: pass; ran on llama.cpp"),
        ("numpy", "engine: pass; file: pass; ran on logitproof's own numpy reference"),
        ("none", "engine: not checked; file: pass"),
    ],
)
def test_the_verdicts_line_names_the_engine_that_ran(converted, checkpoint, ids_file, engine, line):
    assert api.verify(converted(), source=checkpoint, engine=engine, prompts=ids_file).headline == line


@pytest.mark.parametrize(
    ("engine", "settings", "name"),
    [
        ("llamacpp", {"folder": "build"}, "your build of llama.cpp"),
        ("recorded", {"path": "a.npz"}, "the engine that wrote the trace"),
        ("server", {"url": "http://localhost:8080/v1"}, "the server at http://localhost:8080"),
    ],
)
def test_an_engine_is_named_only_if_it_was_given_prompts(engine, settings, name):
    backend = TypeAdapter(BackendSettings).validate_python(read_conf("backend", engine) | settings)
    legs = [Legs(LegReport(), LegReport(), ran, backend.title) for ran in (Probes([]), None)]
    lines = [conclude(each, NO_EXTENT).headline for each in legs]
    assert lines == [f"engine: pass; file: pass; ran on {name}", "engine: pass; file: pass"]
