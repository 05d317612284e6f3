import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from logitproof import api
from logitproof.conformance.kit import beside
from logitproof.engines.llamacpp.process import library_folder
from logitproof.errors import InputError
from tests.cli.conftest import cli, fresh, report  # noqa: F401

# This engine answers with the traces that `traces` has made, so that it starts quickly.
ANSWERING = "import shutil; shutil.copy(os.path.join({folder!r}, os.path.basename(model) + '.safetensors'), trace)"


@pytest.fixture(scope="session")
def kit(made_once):
    return made_once("kit", lambda path: api.kit(path, models=["llama", "llama3", "phi3-window"]))


@pytest.fixture(scope="session")
def traces(made_once, kit):
    """A right trace of `llama`, and one of `llama3` that does not scale RoPE."""

    def write(folder):
        folder.mkdir()
        unscaled = shutil.copytree(kit / "llama3", folder / "unscaled")
        config = json.loads((unscaled / "config.json").read_text())
        (unscaled / "config.json").write_text(json.dumps(config | {"rope_scaling": None, "rope_parameters": None}))
        for name, model in (("llama", kit / "llama"), ("llama3", unscaled)):
            ids = json.loads((kit / f"{name}.tokens.json").read_text())
            (prompts := folder / "ids.jsonl").write_text(json.dumps({"token_ids": ids}))
            api.trace(model, folder / f"{name}.safetensors", prompts=prompts, taps=["resid_post", "logits"])

    return made_once("kit traces", write)


@pytest.fixture
def engine(script, traces):
    refusing = "if 'phi3' in model: print('no <phi3> \\x1b[1m', file=sys.stderr); sys.exit(77)\n"
    return script(refusing + ANSWERING.format(folder=str(traces)))


def outcomes(result):
    return {each["name"]: (each["verdict"], *(x["cause"] for x in each["findings"])) for each in result["models"]}


def test_a_command_gets_a_verdict_on_each_model(kit, engine, tmp_path):
    result = api.conform(kit, command=engine, types="checkpoint", junit=tmp_path / "junit.xml")
    assert outcomes(result.as_dict()) == {
        "llama": ("pass",),
        "llama3": ("fail", "rope_scaling"),
        "phi3-window": ("unsupported",),
    }
    assert (result.exit_code, result.as_dict()["models"][2]["unsupported"]) == (1, "no <phi3> \x1b[1m")
    assert result.findings[0].detail.startswith("On llama3 as checkpoint: ")
    (suite,) = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["3", "1", "0", "1"]
    assert [(each.tag, each.get("message")) for each in suite.iterfind("*/*")] == [
        ("failure", "rope_scaling"),
        ("skipped", r"no <phi3> \x1b[1m"),
    ]
    assert api.conform(kit, command=engine, types="checkpoint", skip="*3").verdict == "pass"


def test_a_pass_names_what_the_trace_left_out(kit, script, tmp_path):
    ids = json.loads((kit / "llama.tokens.json").read_text())
    taps = api.open_model(kit / "llama").trace(ids, taps=["embed", "blk.0.resid_post"])
    np.savez(trace := tmp_path / "first block.npz", token_ids=ids, **taps)
    command = script(f"import shutil; shutil.copy({str(trace)!r}, trace)")
    result = api.conform(kit, command=command, models="llama", types="checkpoint")
    assert result.table[1] == ("llama", "pass", "Not reached: the steps after blk.0.resid_post.")


def test_a_commands_keys_and_folders_are_not_stored(kit, engine, tmp_path):
    command = f"env TOKEN=hf_secret {engine}"
    api.conform(kit, command=command, types="checkpoint", models="llama", folder=tmp_path / "result")
    stored = "".join(each.read_text() for each in (tmp_path / "result").iterdir())
    assert "my engine.py ..." in stored
    assert "hf_secret" not in stored
    assert str(tmp_path) not in stored


def test_a_run_that_judged_nothing_is_no_pass(kit, script, tmp_path):
    result = api.conform(kit, command=script("sys.exit(77)"), models="llama", junit=tmp_path / "junit.xml")
    assert (result.verdict, result.exit_code) == ("inconclusive", 3)
    assert [each["type"] for each in result.as_dict()["models"][0]["files"]] == ["f32", "f16", "q8_0", "q4_0"]
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "1"


@pytest.mark.parametrize(
    ("code", "detail"),
    [
        ("os.abort()", "crashed with SIGABRT"),
        ("open(trace, 'w').write('logits')", "not a whole npz file"),
        ("import numpy; numpy.savez(trace, token_ids=[1, 2])", "token_ids are not those of llama.tokens.json"),
        ("import json, numpy; numpy.savez(trace, token_ids=json.load(open(tokens)), logits=[1.0])", "cannot be judged"),
    ],
)
def test_a_crash_or_a_useless_trace_is_a_finding(kit, script, code, detail):
    result = api.conform(kit, command=script(code), models="llama")
    assert outcomes(result.as_dict()) == {"llama": ("fail", "unknown")}
    assert detail in result.findings[0].detail


def test_a_command_is_never_replayed_and_diff_shows_what_changed(kit, engine, script, fresh, report):  # noqa: F811
    arguments = ("conform", kit, "--command", engine, "--type", "checkpoint", "--model", "llama,phi3*")
    before = report(*arguments)
    script("sys.exit(77 if 'phi3' in model else 1)")
    after = report(*arguments, code=1)
    values = {each.pop("name"): each for each in report("diff", before["run_id"], after["run_id"])["values"]}
    assert values["llama as checkpoint"] == {"before": "pass", "after": "fail: unknown", "held": False}
    assert values["phi3-window as checkpoint"]["held"]


@pytest.mark.slow
def test_llamacpp_passes_but_for_its_limit_and_is_replayed(kit, fresh, report, cli):  # noqa: F811
    # Only a process that has not imported PyTorch spreads the models over the cores.
    command = [sys.executable, "-c", "from logitproof.cli.commands import main; main()", "conform", kit, "--json"]
    first = json.loads(subprocess.run([*command, "--skip", "llama3"], capture_output=True).stdout)
    assert outcomes(first) == {"llama": ("pass",), "phi3-window": ("fail", "sliding_window")}
    assert [len(each["files"]) for each in first["models"]] == [4, 1]
    again = report("conform", kit, "--skip", "llama3", "--junit", "junit.xml", code=1)
    assert (again["replayed"], again["models"]) == (True, first["models"])
    assert ElementTree.parse("junit.xml").getroot().get("tests") == "5"
    assert report("conform", kit, "--model", "phi3*", "--type", "f32", "--allow", "sliding_window")["verdict"] == "pass"
    assert cli("run", "check=conform", f"check.kit={kit}", "check.models=[llama]", "check.types=[f32]").exit_code == 0


@pytest.mark.slow
def test_a_build_that_takes_too_long_is_a_finding(kit):
    result = api.conform(kit, engine=library_folder().parents[1], models="llama", timeout=0.001)
    assert "did not end within 0.001 seconds" in result.findings[0].detail


def test_a_trace_file_is_judged_on_one_model(kit, traces):
    trace = traces / "llama.safetensors"
    assert api.conform(kit, engine=trace, models="llama", types="checkpoint").verdict == "pass"
    with pytest.raises(InputError, match="a trace shows one model"):
        api.conform(kit, engine=trace)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"models": "lama"}, "no model 'lama'; did you mean 'llama'"),
        ({"skip": "*"}, "leaves no model"),
        ({"types": "q8"}, "no type 'q8'; did you mean 'q8_0'"),
        ({"engine": "none"}, "either an engine or a command"),
        ({"engine": "numpy", "command": "true {model} {tokens} {trace}"}, "not both"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_bad_arguments_are_refused(kit, arguments, problem):
    with pytest.raises(InputError, match=problem):
        api.conform(kit, **arguments)


def test_a_changed_kit_is_refused_and_no_report_overwrites_one(kit, tmp_path):
    with pytest.raises(InputError, match="is no kit"):
        api.conform(tmp_path)
    copy = shutil.copytree(kit, tmp_path / "copy")
    with pytest.raises(InputError, match="will not be overwritten"):
        api.conform(copy, junit=copy / "llama-f32.gguf")
    shutil.copy(copy / "llama3-f16.gguf", copy / "llama-f16.gguf")
    with pytest.raises(InputError, match="a file of llama was changed"):
        api.conform(copy)


def test_a_model_leads_to_its_source_and_tokens(kit):
    rest = kit / "phi3-window.tokens.json", kit / "prompts.jsonl"
    assert beside(kit / "phi3-window-q8_0.gguf") == (kit / "phi3-window", *rest)
    assert beside(kit / "phi3-window") == (None, *rest)
    assert beside(kit / "other.gguf") is None
