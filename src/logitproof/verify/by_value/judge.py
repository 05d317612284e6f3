"""Judges each pair of a stage by how far rounding alone would move it, from the engine's values before it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from logitproof.engines.any_family.network import PassState
from logitproof.engines.any_family.pairing import Pair, Restarts
from logitproof.engines.any_family.values import ShownValues
from logitproof.engines.any_family.watched import WatchedNetwork
from logitproof.engines.rounding import Precision, coarsest
from logitproof.formats.stored import Array
from logitproof.formats.thresholds import threshold
from logitproof.results.comparison import Comparison
from logitproof.results.difference import ratio
from logitproof.verify.by_value.rounding_errors import CleanRun, GgmlRun, NoisyRun
from logitproof.verify.by_value.tensor_noise import TensorNoise
from logitproof.verify.judges.gain import drawn_gain, judged_by_gain, sure_gain
from logitproof.verify.judges.noise import Noise, compare_to_noise, could_be_chance, multiples_of, token_energy
from logitproof.verify.tolerances import span_profile

_LEAST_ENERGY = 1e-30
_BRIEF_FROM = 2**16
"""A value of this many elements is hashed only if it fails."""


@dataclass(frozen=True)
class States:
    """Holds where a pass stands between two stages."""

    clean: PassState | None = None
    noisy: tuple[PassState, ...] = ()
    """The same for each draw of errors. There are none if the stream has just been taken from the engine."""
    unsure: Array | None = None
    """Marks the tokens that another choice of experts or keys may have reached since the stream was last taken."""
    shared_ties: Array | None = None
    """Marks the tokens that are near a tie in a choice which an earlier block has handed on."""


@dataclass(frozen=True)
class JudgedStage:
    judge: "ValueJudge"
    stage: int
    before: States
    after: States
    values: Mapping[str, Array]
    """The engine's values in this stage, by their own names."""
    sites: list[str]
    comparisons: dict[str, Comparison]


@dataclass(frozen=True)
class ValueJudge:
    reference: WatchedNetwork
    shown: ShownValues
    prompt: str

    def judge(self, stage: int, before: States, pairs: Mapping[str, Pair], values: Mapping[str, Array]) -> JudgedStage:
        profile, tokens = span_profile(), len(self.reference.token_ids)
        with CleanRun() as run:
            state = self.reference.run(stage, before.clean, clean := Restarts(pairs, values, self.shown))
        own_gains = {site: sure_gain(site, ours, clean.theirs[site]) for site, ours in clean.ours.items()}
        energies, gains = defaultdict[str, list[Array]](list), defaultdict[str, list[float]](list)
        draws, states, comparisons = list[NoisyRun](), list[PassState](), dict[str, Comparison]()

        def drawn(seed: int, magnified: float = 1) -> dict[str, Array]:
            """Runs the stage with one draw of errors, and returns its value at each pair."""
            noise = TensorNoise(len(self.reference.stages) * seed + stage, magnified)
            draws.append(NoisyRun(noise, self.shown.rounding, run, tokens))
            start = before.noisy[seed % len(before.noisy)] if before.noisy else before.clean
            patched = replace(self.reference, patches=(*self.reference.patches, draws[-1].within))
            states.append(
                patched.run(stage, start, noisy := _NoisyRestarts(pairs, values, self.shown, noise, draws[-1]))
            )
            if (constants := clean.logit_constants) is not None:
                stored_as = self.shown.stored_as.get(pairs["logits"].name, "float32")
                precision = coarsest([stored_as, self.shown.rounding.everywhere])
                noisy.ours["logits"] = Noise(seed, magnified).of_shifting(
                    noisy.ours["logits"], clean.ours["logits"], constants, precision
                )
            return {site: rows for site, rows in noisy.ours.items() if site in clean.ours}

        def compared(site: str, noise_energy: Array) -> Comparison:
            found = self._compare(site, clean.ours[site], clean.theirs[site], noise_energy, near_ties, before.unsure)
            return _with_gain(found, own_gains[site], gains[site])

        for seeds in (range(profile.draws), range(profile.draws, profile.draws_before_failing)):
            for site, rows in (each for seed in seeds for each in drawn(seed).items()):
                energies[site].append(_energy(rows - clean.ours[site]))
                if abs(own_gains[site]) > profile.gain_limit:
                    gains[site].append(drawn_gain(site, clean.ours[site], rows))
            near_ties = run.near_ties(draws, tokens) | (False if before.shared_ties is None else before.shared_ties)
            doubted = [site for site in energies if site not in comparisons or could_be_chance(comparisons[site])]
            comparisons |= {site: compared(site, np.mean(energies[site], axis=0)) for site in doubted}
            if not any(map(could_be_chance, comparisons.values())):
                break
        if run.is_recurrent and (jumping := [site for site, each in comparisons.items() if _could_be_a_jump(each)]):
            magnified, count = threshold("noise.magnified_for_jumps"), profile.draws_before_failing
            larger = [drawn(seed, magnified) for seed in range(count, 2 * count)]
            for site in jumping:
                with_jumps = np.mean([_energy(each[site] - clean.ours[site]) for each in larger], axis=0) / magnified**2
                usual, over = np.mean(energies[site], axis=0), multiples_of(comparisons[site]) > profile.row_limit
                comparisons[site] = compared(site, np.where(over, np.maximum(usual, with_jumps), usual))
        # With a float16 cache, some of ggml's kernels round the queries too.
        for in_float16 in [(0, 1), (1,)] if self.shown.rounding.cache_type == "f16" else [()]:
            noisy_sites = [site for site, x in comparisons.items() if (x.noise or 0) > threshold("noise.too_noisy")]
            if noisy_sites and self.shown.rounding.like_ggml:
                with GgmlRun(in_float16):
                    self.reference.run(stage, before.clean, rounded := Restarts(pairs, values, self.shown))
                comparisons |= {site: _with_rounding_repeated(comparisons[site], rounded) for site in noisy_sites}
        after = States(state, shared_ties=near_ties if _hands_on_a_choice(state) else None)
        if not clean.sites or clean.sites[-1] not in clean.ours:
            unsure = near_ties if before.unsure is None else near_ties | before.unsure
            after = replace(after, noisy=tuple(states[: profile.draws]), unsure=unsure)
        return JudgedStage(self, stage, before, after, values, clean.sites, comparisons)

    def rows(self, site: str, count: int) -> Array:
        """Returns the positions of the tokens that a site's `count` compared rows belong to."""
        tokens, rows = len(self.reference.token_ids), self.shown.output_rows
        return np.arange(tokens)[-count:] if count == tokens or site == "pooled" or rows is None else rows

    def _compare(
        self, site: str, ours: Array, theirs: Array, noise: Array, near_ties: Array, earlier: Array | None
    ) -> Comparison:
        """Leaves out a failing token that is near a tie. One that an earlier tie may have reached stays in doubt."""
        comparison = compare_to_noise(site, self.prompt, ours, theirs, noise, brief=ours.size >= _BRIEF_FROM)
        if comparison.within_limit:
            return comparison
        comparison, rows = compare_to_noise(site, self.prompt, ours, theirs, noise), self.rows(site, len(ours))
        own = near_ties if earlier is None else near_ties | earlier
        reached = own if earlier is None else own | np.maximum.accumulate(earlier)
        over = (multiples_of(comparison) > span_profile().typical_limit) & np.isfinite(theirs).all(axis=1)
        for excused, unsure in ((own, False), (reached, True)):
            if not comparison.within_limit and (left_out := excused[rows] & over).any():
                again = compare_to_noise(site, self.prompt, ours, theirs, noise, left_out)
                too_many = bool(left_out.mean() > threshold("noise.most_left_out"))
                comparison = replace(again, left_out=int(left_out.sum()), unsure=unsure or too_many)
        return replace(comparison, position=None if comparison.position is None else int(rows[comparison.position]))


class _NoisyRestarts(Restarts):
    """Rounds each value at random before it is compared, and again after if the engine stored it in 16 bits."""

    def __init__(
        self,
        pairs: Mapping[str, Pair],
        values: Mapping[str, Array],
        shown: ShownValues,
        noise: TensorNoise,
        run: NoisyRun,
    ) -> None:
        super().__init__(pairs, values, shown)
        self._noise, self._run = noise, run

    def __call__(self, site: str, value: Array) -> None:
        stored_as = self._shown.stored_as.get(pair.name) if (pair := self._pairs.get(site)) else None
        self._round(value, stored_as or self._shown.rounding.everywhere)
        super().__call__(site, value)
        if site in self.ours:
            self._run.note_pair(value)
        if stored_as:
            self._round(value, stored_as)

    def _round(self, value: Array, precision: Precision) -> None:
        tensor = torch.from_numpy(value)
        tensor.copy_(self._noise.of_rounding(tensor, precision))


def _hands_on_a_choice(state: PassState) -> bool:
    leaves = tree_leaves((state.output, dict(state.shared)))
    return any(isinstance(each, torch.Tensor) and not each.is_floating_point() for each in leaves)


def _could_be_a_jump(comparison: Comparison) -> bool:
    """Says whether only single tokens fail. After a recurrent layer, rounding moves a token far but rarely."""
    is_usual_token_right = np.median(multiples_of(comparison)) <= span_profile().typical_limit
    return not comparison.within_limit and could_be_chance(comparison) and bool(is_usual_token_right)


def _with_rounding_repeated(comparison: Comparison, rounded: Restarts) -> Comparison:
    """A product that nearly cancels is mostly rounding. Repeating that rounding shows that it hides nothing."""
    ours, theirs = rounded.ours[comparison.tap], rounded.theirs[comparison.tap]
    left = float(ratio(*(np.linalg.norm(each, axis=1) for each in (ours - theirs, ours))).max())
    return replace(comparison, noise=min(comparison.noise or 0, left))


def _energy(errors: Array) -> Array:
    """Returns each token's squared error. float32 is many times as fast, and does unless it overflows or underflows."""
    with np.errstate(all="ignore"):
        energy = np.vecdot(errors, errors)
    return energy.astype(float) if ((energy > _LEAST_ENERGY) & np.isfinite(energy)).all() else token_energy(errors)


def _with_gain(comparison: Comparison, gain: float, drawn: list[float]) -> Comparison:
    if not comparison.within_limit:
        return comparison
    return judged_by_gain(replace(comparison, gain=gain), drawn, size=float(np.median(multiples_of(comparison))))
