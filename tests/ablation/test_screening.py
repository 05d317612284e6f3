from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from logitproof import api
from logitproof.ablation.components import KINDS, Component, Site, select_components
from logitproof.ablation.estimates import estimate
from logitproof.ablation.screening import screen
from logitproof.ablation.sweep.engine import SweepOutcome, sweep
from logitproof.ablation.sweep.readout import Effects
from logitproof.ablation.task import Task
from logitproof.engines.streamed.device import Device
from logitproof.families import MODEL_TYPES
from logitproof.formats.stored import StoredTensor
from logitproof.graph.ngrams import NgramEmbed
from logitproof.graph.operators import Add, Columns
from logitproof.graph.taps import TOKENS
from logitproof.graph.weights import Weight, Weights
from logitproof.model.model import open_model
from tests.plain_ablation import task_of
from tests.tiny import DECODER_TYPES, TOKEN_IDS, quick_only, write_checkpoint, write_jsonl


def rows_of(model, **options):
    return {row["name"]: row for row in api.ablate(model, **options).as_dict()["components"]}


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    ids = np.random.default_rng(0).integers(3, 300, (4, 30)).tolist()
    return write_jsonl(tmp_path_factory.mktemp("screening") / "p.jsonl", *({"token_ids": x} for x in [*ids, TOKEN_IDS]))


@pytest.mark.slow
@pytest.mark.parametrize("ablation", ["zero", "mean"])
def test_where_effects_are_small_the_estimates_are_near_them(tmp_path, prompts, device_name, ablation):
    def weaken(weights):
        for name in (name for name in weights if "o_proj" in name or "down_proj" in name):
            weights[name] *= 0.002

    source = write_checkpoint(tmp_path / "m", change=weaken)
    options = {"components": "layer,ffn,head,blk.1.neuron.7", "prompts": prompts, "ablation": ablation}
    exact, screened = rows_of(source, **options), rows_of(source, top=2, device=device_name, **options)
    assert [name for name in exact if not 0.6 < screened[name]["estimate"] / exact[name]["kl"] < 1.6] == []
    measured = {name: row for name, row in screened.items() if row["exact"]}
    assert set(sorted(exact, key=lambda name: -exact[name]["kl"])[:2]) <= measured.keys() < exact.keys()
    assert {name: row["kl"] for name, row in measured.items()} == pytest.approx(
        {name: exact[name]["kl"] for name in measured}, rel=1e-3, abs=1e-7
    )
    estimated = [row for row in screened.values() if not row["exact"]]
    assert all((row["kl"], row["flip_rate"], row["kl_interval"]) == (row["estimate"], None, None) for row in estimated)


def makers(graph, tap):
    """Names the weights that scale a tap, and nothing else, when they are all scaled."""
    step = graph[tap]
    factors = step.inputs if isinstance(step.op, Add) else step.inputs[-1:]
    return step.weights or [name for each in factors for name in makers(graph, each)]


def amplify(graph, values, component, factor):
    """Scales what a component passes on, in `values`, which holds the weights by name."""
    (site,) = component.sites
    reader = graph.readers[site.tap][0]
    if component.kind == "head":
        size = graph.widths[site.tap] // next(part.count for part in graph.parts if part.tap == site.tap)
        own = np.arange(graph.widths[site.tap]) // size == site.index
        if isinstance(reader.op, Columns):
            own, reader = own[list(reader.op.chosen)], graph.readers[reader.tap][0]
        for name, columns in zip(reader.unbiased_weights, np.split(own, len(reader.unbiased_weights)), strict=True):
            values[name][:, columns] *= factor
    else:
        for name in [reader.weights[site.index]] if component.kind == "expert" else makers(graph, site.tap):
            values[name] *= factor


def amplified(model, factors, folder):
    """Returns the model with each of these components scaled by its factor."""
    values = {name: model.weights[name].copy() for name in model.weights.lazy}
    for component, factor in factors:
        amplify(model.graph, values, component, factor)
    return with_weights(model, values, folder)


def with_weights(model, values, folder):
    weights = {}
    folder.mkdir()
    for name, each in values.items():
        each.tofile(folder / name)
        weights[name] = Weight(StoredTensor(name, "F32", each.shape, folder / name, 0, each.nbytes))
    return replace(model, weights=Weights(weights))


@pytest.mark.parametrize("model_type", quick_only(MODEL_TYPES, "qwen3_moe"))
def test_each_familys_estimates_put_a_strong_component_of_each_kind_first(tmp_path, family_checkpoint, model_type):
    model = open_model(family_checkpoint(model_type))
    task = Task(np.random.default_rng(0).integers(3, 300, (9, 30)).tolist())
    sublayers = select_components(model.graph, ["attn", "ffn"])
    # Estimates hold where effects are small.
    weak = amplified(model, [(each, 1e-4) for each in sublayers], tmp_path / "weak")
    for kind in sorted({part.kind for part in model.graph.parts} - {None}):
        components = select_components(model.graph, [kind])
        before = estimate(weak, task, components, (), Device("cpu")).components
        # The best of the weakest sublayer has far to move up, and is no expert that goes unused.
        best = {components[at].first_sublayer: at for at in before.argsort()}
        strong = components[min(best.values(), key=before.__getitem__)]
        factors = [(each, 30) for each in sublayers if each.first_sublayer == strong.first_sublayer]
        # Gemma 4 normalizes the sum of a token's experts, so no gradient shows that one of them was scaled.
        if (model_type, kind) != ("gemma4_text", "expert"):
            factors.append((strong, 4))
        after = estimate(amplified(weak, factors, tmp_path / kind), task, components, (), Device("cpu"))
        assert components[after.components.argmax()].name == strong.name


def assert_estimates_are_exact_to_first_order(model, task):
    components, device = select_components(model.graph, KINDS), Device("cpu")
    estimates = estimate(model, task, components, (), device).components
    exact = sweep(model, task, components, device).effects.means()
    by_name = {each.name: value for each, value in zip(components, estimates, strict=True)}
    if all(part.kind for part in model.graph.parts):
        assert by_name["blk.1"] == pytest.approx(by_name.get("blk.1.attn", 0) + by_name.get("blk.1.ffn", 0), abs=1e-7)
    for kind in {each.kind for each in components} - {"layer"}:
        own = np.array([each.kind == kind for each in components])
        assert np.linalg.norm((estimates - exact)[own]) < 0.1 * np.linalg.norm(exact[own]), kind


@pytest.mark.usefixtures("either_product")
@pytest.mark.parametrize("ablation", ["zero", "mean"])
def test_one_backward_pass_gives_a_weak_components_change_of_the_answer(tmp_path, family_checkpoint, ablation):
    model = open_model(family_checkpoint("qwen3_moe"))
    weak = amplified(model, [(each, 1e-3) for each in select_components(model.graph, ["attn", "ffn"])], tmp_path / "m")
    assert_estimates_are_exact_to_first_order(weak, task_of([TOKEN_IDS[:9], TOKEN_IDS[3:8]], ablation, "last"))


@pytest.mark.parametrize("model_type", quick_only(DECODER_TYPES, "qwen3_moe"))
def test_one_backward_pass_gives_the_patches_from_a_near_counterfactual(tmp_path, family_checkpoint, model_type):
    model, prompts = open_model(family_checkpoint(model_type)), [range(30, 39), range(40, 45), range(50, 59)]
    values = {name: model.weights[name].copy() for name in model.weights.lazy}
    # Each token of the counterfactual is embedded almost as the prompt's is, so every patch is small.
    nudge = 2e-4 * values["embed"][130:160]
    for step in model.graph.readers[TOKENS]:
        values[step.tap][130:160] = values[step.tap][30:60]
    values["embed"][130:160] += nudge
    # A table of n-grams is read by a hash, so all of its rows must be alike.
    for tap in model.graph.ops(NgramEmbed):
        values[tap][:] = values[tap][0]
    others = [[token + 100 for token in prompt] for prompt in prompts]
    task = replace(task_of(list(map(list, prompts)), "patch", "last"), counterfactuals=others)
    assert_estimates_are_exact_to_first_order(with_weights(model, values, tmp_path / "m"), task)


def test_the_top_neuron_is_found_and_its_kl_is_that_of_transformers(tmp_path, ids_file, device_name):
    source = write_checkpoint(tmp_path / "m", change=lambda x: x["model.layers.1.mlp.down_proj.weight"][:, 70].mul_(30))
    options = {"components": "neuron", "prompts": ids_file, "device": device_name}
    result = api.ablate(source, top=1, folder=tmp_path / "result", **options)
    assert (len(result.table), result.table[1][0], result.metrics["components"]) == (2, "blk.1.neuron.70", 192)
    stored = safetensors.numpy.load_file(tmp_path / "result" / "neuron_estimates.safetensors")
    assert (stored["blk.0.act"].shape, stored["blk.1.act"].argmax()) == ((96,), 70)
    network = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32").requires_grad_(False)
    intact = network(torch.tensor([TOKEN_IDS])).logits.log_softmax(-1)
    network.model.layers[1].mlp.down_proj.weight[:, 70] = 0
    kl = (intact.exp() * (intact - network(torch.tensor([TOKEN_IDS])).logits.log_softmax(-1))).sum(-1).mean()
    assert result.metrics["max_kl"] == pytest.approx(float(kl), 1e-3)
    with pytest.raises(api.LogitproofError, match="too many neurons"):
        api.ablate(source, **options)


def test_a_neuron_is_ablated_alike_without_the_fast_paths(monkeypatch, checkpoint, prompts):
    options = {"components": "blk.0.neuron.3,blk.0.neuron.95+blk.1.head.0", "prompts": prompts, "ablation": "mean"}
    fused = [row["kl"] for row in rows_of(checkpoint, **options).values()]
    monkeypatch.setattr("logitproof.ablation.sweep.sublayers.fused_term", lambda *_: None)
    assert [row["kl"] for row in rows_of(checkpoint, **options).values()] == pytest.approx(fused, 1e-3)


@pytest.mark.parametrize(("truths", "rounds"), [([1] * 13, [12]), ([5, 6, 7, 8, *[1] * 8, 9], [12, 1])])
def test_estimates_that_prove_low_lead_further_down_the_list(truths, rounds):
    estimates = {Component(str(at), "head", (Site("", at),)): 1 if at < 13 else 0.01 for at in range(30)}
    sizes = []

    def measure(batch):
        sizes.append(len(batch))
        effects = Effects.blank(len(batch), 1)
        effects.kl[:, 0] = [truths[each.sites[0].index] for each in batch]
        return SweepOutcome(effects, 1, 0, 0)

    assert screen(estimates, 4, measure).outcome.effects.kl[:, 0].tolist() == truths[: sum(rounds)]
    assert sizes == rounds
