import numpy as np
import pytest

from logitproof.errors import InputError
from logitproof.formats import traces


def test_what_is_past_a_limit_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "sparse.npz").open("wb") as file:
        file.truncate(traces.MAX_TRACE_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 64 GiB"):
        traces.read_trace(tmp_path / "sparse.npz")
    (tmp_path / "sparse.npz").unlink()

    np.savez_compressed(tmp_path / "long.npz", token_ids=np.zeros(traces.MAX_TOKENS + 1, np.int8))
    with pytest.raises(InputError, match="token ids is over the limit"):
        traces.read_trace(tmp_path / "long.npz")

    monkeypatch.setattr(traces, "MAX_ENTRIES", 1)
    for name in ("t.npz", "t.safetensors"):
        traces.write_trace(tmp_path / name, [1], {"logits": np.zeros(3)})
        with pytest.raises(InputError, match="2 entries is over the limit"):
            traces.read_trace(tmp_path / name)


def test_a_misspelt_declaration_is_not_taken_for_the_default(tmp_path):
    np.savez(tmp_path / "t.npz", token_ids=[1], precison="float16")
    with pytest.raises(InputError, match="did you mean 'precision'"):
        traces.read_trace(tmp_path / "t.npz")
