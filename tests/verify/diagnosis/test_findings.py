import pytest

from logitproof import api
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.model.model import open_model
from logitproof.verify.diagnosis.catalogue.positions import shifted_positions
from logitproof.verify.judges.spans import rerun, whole_pass
from tests.tiny import TOKEN_IDS
from tests.traces import causes, saved


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shifted", "is_harmful"),
    [
        ("deepseek_v4", "q_rope context", True),
        ("deepseek_v4", "q_rope k_rope", True),
        ("deepseek_v4", "q_rope k_rope group_k_rope context", False),
        ("gemma4_text", "q_rope", True),
        ("gemma4_text", "q_rope k_rope", False),
    ],
)
def test_a_shift_of_positions_passes_only_if_the_whole_attention_has_it(
    tmp_path, family_checkpoint, family, shifted, is_harmful
):
    model, taps = open_model(family_checkpoint(family)), {}
    faults = [shifted_positions(role, 1) for role in shifted.split()]
    whole = whole_pass(model.graph, TOKEN_IDS)
    rerun(NumpyBackend(model), whole, lambda call, value: taps.setdefault(call.step.tap, value), faults)
    shown = {tap: taps[tap] for tap in NumpyBackend(model).taps()}
    result = api.verify(model.path, engine=saved(tmp_path, shown, None))
    assert causes(result) == ([("engine", "position_offset")] if is_harmful else [])
