"""Against the real mlx_lm.server, on loopback."""

import sys

import pytest
import torch

from logitproof import api
from logitproof.errors import LoadError
from tests.engines.servers.programs import running, settings_for, verify_loaded
from tests.tiny import edit_json, free_port, places, write_checkpoint, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url(tmp_path_factory, checkpoint):
    port = free_port()
    command = [sys.executable, "-m", "mlx_lm", "server", "--host", "127.0.0.1", "--port", str(port)]
    # With no cache of the Hub, it fails to list its models.
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub") / "absent")}
    with running([*command, "--model", checkpoint], port, "/health", **offline) as address:
        yield address


@pytest.fixture
def prompts(tmp_path):
    return write_jsonl(tmp_path / "prompts.jsonl", {"text": "the ferry and the ledger are in a harbour, waiting."})


def test_the_model_that_it_was_started_with_passes(url, checkpoint, prompts):
    result = api.verify(checkpoint, engine=url, prompts=prompts)
    assert (result.verdict, "ran on mlx-lm 0." in result.headline) == ("pass", True)
    assert "stops generating at '<|im_end|>'" in str(result.summary)


def test_a_float32_model_gets_no_allowance_for_bfloat16(url, tmp_path, prompts):
    loaded = write_checkpoint(tmp_path / "loaded", dtype=torch.float32, rope_theta=49000.0)
    assert verify_loaded(url, loaded, prompts=prompts).verdict == "pass"
    result = verify_loaded(url, loaded, write_checkpoint(tmp_path / "m", dtype=torch.float32), prompts=prompts)
    assert [each[:2] for each in places(result)] == [("engine", "rope_base")]


def test_what_it_does_not_load_is_refused(url, tmp_path, converted):
    edit_json(write_checkpoint(tmp_path / "m") / "config.json", model_type="not_invented_yet")
    for path, reason in ((tmp_path / "m", "not_invented_yet"), (converted(), "no GGUF")):
        with pytest.raises(LoadError, match=reason), settings_for(url).serving(path):
            pass
