import pytest

from logitproof.errors import InputError
from logitproof.formats.conf import read_conf
from logitproof.model.model import open_model
from logitproof.model.synthetic import Recipe, generate

RECIPE = read_conf("model", "synthetic")["generated"]


def test_the_pinned_recipe_gives_the_contracts_model(tmp_path):
    generate(Recipe(**RECIPE), tmp_path)
    model = open_model(tmp_path)
    assert (model.graph["blk.0.scores"].op.head_map, model.settings.tied_head, model.extent.context_length) == (
        (0, 0, 1, 1),
        True,
        16,
    )
    assert model.weights["blk.1.gate"].std() == pytest.approx(0.1, abs=0.01)


def test_other_weights_do_not_pass_for_the_pinned_ones(tmp_path):
    with pytest.raises(InputError, match="is pinned"):
        generate(Recipe(**RECIPE | {"seed": 1}), tmp_path)
