from functools import partial

import numpy as np
import pytest

from logitproof import api
from logitproof.ablation.components import select_components
from logitproof.ablation.greedy import remove_greedily
from logitproof.ablation.sweep.engine import sweep
from logitproof.ablation.task import Task
from logitproof.engines.streamed.device import Device
from logitproof.model.model import open_model
from tests.plain_ablation import plain_effects
from tests.tiny import TOKEN_IDS


def test_each_removal_is_the_cheapest_together_with_the_earlier_ones(tmp_path, checkpoint, ids_file):
    result = api.ablate(checkpoint, components="head", greedy=5, prompts=ids_file, folder=tmp_path)
    alone = {row["name"]: row["kl"] for row in result.details["components"]}
    removed, curve = [], []
    for _ in range(5):
        left = [name for name in alone if name not in removed]
        trials = ["+".join([*removed, name]) for name in left]
        kls = plain_effects(open_model(checkpoint), Task([TOKEN_IDS]), trials)["kl"].mean(axis=1)
        removed.append(left[np.argmin(kls)])
        curve.append(min(kls))
    assert [row["name"] for row in result.details["greedy"]] == removed != sorted(alone, key=alone.get)[:5]
    assert [row["kl"] for row in result.details["greedy"]] == pytest.approx(curve, rel=1e-3)
    assert [line[0] for line in result.table[1:]] == removed
    assert (tmp_path / "greedy.png").is_file()


def test_what_lies_inside_a_removed_component_is_not_removed_again(checkpoint, ids_file):
    chosen = "blk.1.attn,blk.1.ffn,blk.1,blk.1.head.0,blk.1.neuron.3"
    result = api.ablate(checkpoint, components=chosen, greedy=5, prompts=ids_file)
    kls = [row["kl"] for row in result.details["greedy"]]
    assert len(set(kls)) == len(kls) < 5
    assert kls[-1] == pytest.approx(result.metrics["layer.mean_kl"], rel=1e-3)
    assert "It stopped short of 5, because all other components lie inside these." in result.summary


@pytest.mark.parametrize(("first", "second"), [("blk.1.attn", "blk.1.neuron.3"), ("blk.1.ffn", "blk.1.head.0")])
def test_the_heads_or_neurons_of_a_removed_sublayer_are_no_candidates(checkpoint, first, second):
    model = open_model(checkpoint)
    components = select_components(model.graph, [first, "blk.1.head.0", "blk.1.neuron.3"])
    measure = partial(sweep, model, Task([TOKEN_IDS]), device=Device("cpu"))
    alone = measure(components)
    alone.effects.kl[[each.name for each in components].index(first)] = 0
    removed, _ = remove_greedily(model.graph, components, alone, 3, measure)
    assert [each.name for each in removed] == [first, second]
