"""Derives a steering vector from pairs of prompts, measures what it does, and keeps it if its canaries pass."""

from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime

import numpy as np

from logitproof.engines.probes import contrast_file, load_probes
from logitproof.errors import InputError
from logitproof.formats.files import replacing
from logitproof.formats.gguf_writer import Plain
from logitproof.formats.prompts import read_prompts
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.formats.vectors import Vector, read_vector, write_vector
from logitproof.locations import PROMPTS, user_path
from logitproof.model.subject import GenericSubject, Subject
from logitproof.progress import progress_bar
from logitproof.results.result import CheckResult
from logitproof.steering.canaries import run_canaries
from logitproof.steering.directions import differences, direction, random_like, separation
from logitproof.steering.effect import EffectMeter, first_near_best, replies
from logitproof.steering.facts import FINGERPRINT, fingerprint
from logitproof.steering.models import Conversation, open_steerable
from logitproof.steering.settings import CalibrateSettings
from logitproof.steering.steerable import Prompts, Steerable

LEAST_PAIRS, MOST_PAIRS = 3, 2000
_MOST_HELD_OUT, _MOST_LAYERS, _NEUTRAL_TOKENS = 32, 10, 48
_STRENGTHS = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0)
# The very best next-token effect lies late and strong, where generated text falls into loops.
_ENOUGH_OF_A_LAYER, _ENOUGH_OF_A_STRENGTH = 0.95, 0.9


class _Rejected(Exception):
    pass


@dataclass(frozen=True)
class _Recipe:
    settings: CalibrateSettings
    site: str
    hook: str

    def vector(self, layer: int, values: Array, strength: float) -> Vector:
        """For `add`, the strength goes into the tensor, because llama.cpp reads no alpha."""
        lengths = np.linalg.norm(values, axis=1, keepdims=True)
        if not lengths.all():
            raise InputError(f"the two sets do not differ on average at block {layer}, so they give no direction")
        adds = self.settings.mode == "add"
        tensor = (values * strength if adds else values / lengths).ravel().astype(np.float32)
        return Vector({layer: tensor}, self.settings.mode, self.hook, 1.0 if adds else strength, self.site)


def calibrate(subject: Subject | GenericSubject, settings: CalibrateSettings) -> CheckResult:
    steerable = open_steerable(subject, settings.device)
    facts = steerable.facts
    hook = facts.site(settings.hook or settings.site or facts.default_hook)
    recipe = _Recipe(settings, facts.site(settings.site or hook), hook)
    facts.require_place(facts.default_layer if settings.layer is None else settings.layer, hook, settings.mode)
    if settings.per_stream and min(facts.streams_at(hook), facts.streams_at(recipe.site)) == 1:
        raise InputError("a direction for each stream needs a residual of several streams as both site and hook")
    out, files = user_path(settings.out), [contrast_file(each) for each in (settings.positive, settings.negative)]
    inputs = (*subject.model.files, *(subject.source.files if subject.source else ()), *files)
    result = CheckResult()
    with suppress(_Rejected), replacing(out, inputs) as scratch:
        positive, negative = _pairs(subject, settings, result)
        neutral = list(load_probes(None, subject.model, subject.source, _NEUTRAL_TOKENS).token_ids.values())[:2]
        vector = _fitted(steerable, recipe, positive, negative, neutral, result)
        write_vector(scratch, replace(vector, metadata=_provenance(subject, steerable, settings, result)))
        vector = read_vector(scratch)
        canaries = run_canaries(steerable, subject.model, vector, neutral[0])
        result.details["canaries"] = [asdict(canary) for canary in canaries]
        result.not_checked += [canary.detail for canary in canaries if canary.passed is None]
        ran = [canary for canary in canaries if canary.passed is not None]
        result.table = [
            ("", "canary", "value", "requires"),
            *(("pass" if each.passed else "FAIL", each.name, f"{each.value:.2g}", each.detail) for each in ran),
        ]
        if not all(canary.passed for canary in ran):
            result.verdict, result.headline = "fail", "a check of the steering hook failed, so no vector was written"
            raise _Rejected
        result.details["openings"] = _sample_replies(subject, steerable, vector, negative, settings.new_tokens, result)
        layer, strength = (result.details[key] for key in ("layer", "strength"))
        result.verdict, result.outputs = "pass", [out]
        result.headline = f"wrote a vector: {vector.mode} at block {layer}, {hook}, strength {strength:g}"
    result.summary += steerable.notes
    return result


def _pairs(
    subject: Subject | GenericSubject, settings: CalibrateSettings, result: CheckResult
) -> tuple[Prompts, Prompts]:
    sides = []
    for side, name in (("positive", settings.positive), ("negative", settings.negative)):
        probes = load_probes(str(contrast_file(name)), subject.model, subject.source, settings.max_tokens)
        result.attachments[side] = probes.identities
        sides.append(list(probes.token_ids.values()))
    positive, negative = sides
    if len(positive) != len(negative):
        raise InputError(
            f"the files' lines must pair up, but there are {len(positive)} positive and {len(negative)} negative"
        )
    if sorted(positive) == sorted(negative):
        raise InputError("the positive and negative prompts are identical, so they give no direction")
    # A repeated pair could otherwise be both fitted and held out.
    pairs = list(dict.fromkeys((tuple(one), tuple(other)) for one, other in zip(*sides, strict=True) if one != other))
    if not LEAST_PAIRS <= len(pairs) <= MOST_PAIRS:
        amount = "few" if len(pairs) < LEAST_PAIRS else "many"
        raise InputError(f"too {amount} prompts: {len(pairs)} distinct pairs; give {LEAST_PAIRS} to {MOST_PAIRS:,}")
    if len(pairs) < len(positive):
        result.summary.append(f"Left out {len(positive) - len(pairs)} pairs that repeat, or whose sides are the same.")
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _fitted(
    steerable: Steerable, recipe: _Recipe, positive: Prompts, negative: Prompts, neutral: Prompts, result: CheckResult
) -> Vector:
    settings, depth, count = recipe.settings, steerable.facts.layers, len(positive)
    # Early blocks hold little but the token, and in the last ones a vector only bends the logits.
    middle = np.linspace(max(1, depth // 5), max(1, depth * 4 // 5), _MOST_LAYERS).round().astype(int)
    layers = sorted(set(middle.tolist())) if settings.layer is None else [settings.layer]
    with progress_bar("Capturing", None):
        captured = steerable.capture([*positive, *negative], recipe.site, layers)
    gaps = {
        layer: differences(rows[:count], rows[count:], per_stream=settings.per_stream)
        for layer, rows in captured.items()
    }
    held = np.random.default_rng(0).permutation(count)[: min(_MOST_HELD_OUT, -(-count // 4))]
    trained = {layer: direction(np.delete(rows, held, axis=0), settings.method) for layer, rows in gaps.items()}
    # Adding moves the negatives toward the positives, and projecting out moves the positives back.
    start, goal = (negative, positive) if settings.mode == "add" else (positive, negative)
    meter = EffectMeter(steerable, [start[each] for each in held], [goal[each] for each in held], neutral)

    strengths = sorted({*_STRENGTHS, settings.strength or 1.0})
    with progress_bar("Measuring the effect", len(layers) + len(strengths)) as advance:
        by_layer, doses = {}, []
        for layer in layers:
            by_layer[layer] = meter.effect(recipe.vector(layer, trained[layer], settings.strength or 1.0))
            advance(1)
        layer = first_near_best(by_layer, _ENOUGH_OF_A_LAYER)
        for strength in strengths:
            real, control = (
                recipe.vector(layer, each, strength) for each in (trained[layer], random_like(trained[layer]))
            )
            doses.append({"strength": strength, "effect": meter.effect(real), "kl": meter.cost(real)})
            doses[-1] |= {"random_effect": meter.effect(control), "random_kl": meter.cost(control)}
            advance(1)
    chosen = first_near_best({each["strength"]: each["effect"] for each in doses}, _ENOUGH_OF_A_STRENGTH)
    dose = doses[strengths.index(settings.strength or (chosen if settings.layer is None else 1.0))]

    result.metrics |= separation(gaps[layer]) | dose | {"layer": layer, "pairs": count, "held_out_pairs": len(held)}
    result.layer_metrics["effect_by_layer"] = [by_layer.get(each, np.nan) for each in range(depth)]
    separates = result.metrics["separation.p_value"] <= threshold("steering.most_p_value")
    shown = dose["effect"] > max(0, dose["random_effect"]) and separates
    result.details |= {"layer": layer, "strength": dose["strength"], "hook": recipe.hook, "site": recipe.site}
    result.details |= {"mode": settings.mode, "effect_shown": shown, "doses": doses}
    result.summary += _findings(result.metrics, recipe, shown=shown)
    return recipe.vector(layer, direction(gaps[layer], settings.method), dose["strength"])


def _findings(metrics: dict[str, float], recipe: _Recipe, *, shown: bool) -> list[str]:
    accuracy, chance, p_value = (metrics[f"separation.{key}"] for key in ("accuracy", "shuffled_accuracy", "p_value"))
    lines = [
        f"{accuracy:.0%} of {metrics['pairs']} pairs separate when held out, and {chance:.0%} with shuffled labels "
        f"(p = {p_value:.2g}).",
        f"On {metrics['held_out_pairs']} held-out pairs it closes {metrics['effect']:.0%} of the gap, at KL "
        f"{metrics['kl']:.2g} on neutral text. A random direction of its length closes {metrics['random_effect']:.0%}, "
        f"at KL {metrics['random_kl']:.2g}.",
    ]
    if not shown:
        lines.append("Warning: these figures show no effect beyond chance. Try more pairs, or a sharper contrast.")
    if recipe.site != recipe.hook:
        lines.append(f"Warning: it was captured at {recipe.site} and acts at {recipe.hook}.")
    return lines


def _sample_replies(
    subject: Subject | GenericSubject,
    steerable: Steerable,
    vector: Vector,
    spare: Prompts,
    count: int,
    result: CheckResult,
) -> list[dict[str, str]]:
    """Generates greedy replies to questions that are no part of the contrast."""
    with ExitStack() as stack:
        talk = Conversation(subject, stack)
        questions = [prompt.raw for prompt in read_prompts(PROMPTS / "questions.txt")] if talk.tokenizer else []
        try:
            prompts = {text: talk.ask(text) for text in questions} or {talk.spell(ids): list(ids) for ids in spare[:4]}
            count = talk.room_after(list(prompts.values()), count)
        except InputError as error:
            result.not_checked.append(f"Generated text: {error}.")
            return []
    rows = replies(steerable, talk, vector, prompts, count)
    result.summary += [f"{row['prompt']!r} Before: {row['before']!r} After: {row['after']!r}" for row in rows[:3]]
    if silent := sum(not row["after"].strip() for row in rows):
        result.summary.append(f"Warning: with the vector, {silent} of {len(rows)} replies are empty.")
    return rows


def _storable(name: str) -> str:
    """A file's name need not be UTF-8."""
    return name.encode(errors="replace").decode()


def _provenance(
    subject: Subject | GenericSubject, steerable: Steerable, settings: CalibrateSettings, result: CheckResult
) -> dict[str, Plain]:
    names = (_storable(contrast_file(each).name) for each in (settings.positive, settings.negative))
    keys: dict[str, Plain] = {
        "controlvector.model_hint": steerable.facts.family,
        "glp.method": {"mean": "difference of means", "pca": "PCA"}[settings.method] + " at the last token",
        "glp.contrast": " against ".join(names),
        "glp.created": datetime.now(UTC).date().isoformat(),
        "glp.validation": " ".join(result.summary),
        "general.base_model.count": 1,
        "general.base_model.0.name": _storable(subject.name),
        FINGERPRINT: fingerprint(subject),
    }
    if origin := subject.origin:
        organization, _, name = origin.repository.partition("/")
        base = {"name": name, "organization": organization, "version": origin.revision}
        base["repo_url"] = f"https://huggingface.co/{origin.repository}"
        keys |= {f"general.base_model.0.{key}": value for key, value in base.items()}
    return keys
