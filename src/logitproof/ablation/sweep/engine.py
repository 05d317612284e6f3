"""Runs a sweep layer by layer. A branch forks from the intact run at its first edit, and shares all weights with it."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from logitproof.ablation.components import Component
from logitproof.ablation.sweep.edits import Edits, Means, Patches
from logitproof.ablation.sweep.plan import NoRoom, Plan, Wave, make_plan
from logitproof.ablation.sweep.readout import Effects, Readout, cosine_distances, logit_differences
from logitproof.ablation.sweep.resume_state import ResumePoint, ResumeState
from logitproof.ablation.sweep.sublayers import Sublayer, embedded, sublayers_of, to_head
from logitproof.ablation.sweep.terms import Workbench
from logitproof.ablation.sweep.tile_pool import ForEach, in_turn, tile_pool
from logitproof.ablation.sweep.tiles import Pack, Tile, slices
from logitproof.ablation.task import Task
from logitproof.engines.streamed.device import Device
from logitproof.engines.streamed.matrices import SweepWeights
from logitproof.errors import InputError
from logitproof.formats.sizes import format_size
from logitproof.formats.stored import Array
from logitproof.graph.operators import Pool, Unembed
from logitproof.model.model import NativeModel
from logitproof.progress import Advance, progress_bar

# A process's own size varies by about this much from one start to the next.
_JITTER = 20_000_000


@dataclass(frozen=True)
class SweepOutcome:
    effects: Effects
    waves: int
    resumed_share: float
    """Of the work, done before an interruption."""
    peak_bytes: int


def gathered(picks: Sequence[tuple[SweepOutcome, int]]) -> SweepOutcome:
    """Makes one outcome of chosen branches from several sweeps of the same task."""
    outcomes = [outcome for outcome, _ in picks]
    by_branch = {
        name: np.stack([getattr(outcome.effects, name)[branch] for outcome, branch in picks])
        for name, values in vars(outcomes[0].effects).items()
        if values.ndim == 2
    }
    return SweepOutcome(
        replace(outcomes[0].effects, **by_branch),
        max(each.waves for each in outcomes),
        max(each.resumed_share for each in outcomes),
        max(each.peak_bytes for each in outcomes),
    )


def sweep(
    model: NativeModel,
    task: Task,
    branches: Sequence[Component],
    device: Device,
    *,
    budget: int | None = None,
    resume_path: Path | None = None,
) -> SweepOutcome:
    """`branches` must be in the order of their first edits."""
    overhead, resume_state = device.overhead(), ResumeState(resume_path)
    budget = budget or device.default_budget()
    place = resume_state.place()
    if place is None or place.room > budget - overhead + _JITTER:
        place = ResumePoint(budget - overhead)
    sublayers = sublayers_of(model.graph)
    try:
        plan = make_plan(model, sublayers, task, len(branches), place.room, device.matrix_elements, device.tile_rows)
    except NoRoom as lack:
        needed = format_size(overhead + lack.needed + _JITTER)
        raise InputError(f"a memory budget of {format_size(budget)} is too small: this sweep needs {needed}") from None
    # Each thread has a heap of its own, with its own slack.
    spare_tiles = 0 if device.is_cuda else (budget - overhead - plan.room) // (2 * plan.tile_bytes)
    with device.computing(budget), tile_pool(spare_tiles) as for_each:
        run = _Sweep(model, sublayers, task, branches, plan, device.place, resume_state, for_each)
        resumed_share = run.run(replace(place, room=min(place.room, plan.room)))
        return SweepOutcome(run.effects, len(plan.waves), resumed_share, device.peak())


class _Sweep:
    def __init__(
        self,
        model: NativeModel,
        sublayers: Sequence[Sublayer],
        task: Task,
        branches: Sequence[Component],
        plan: Plan,
        place: torch.device,
        resume_state: ResumeState,
        for_each: ForEach,
    ) -> None:
        self._model, self._task, self._branches, self._plan = model, task, branches, plan
        self._device, self._resume_state, self._for_each = place, resume_state, for_each
        self._starts = np.cumsum([0, *task.predictions])
        self._sublayers, self._steps = sublayers, len(sublayers)
        self.effects = Effects.blank(
            len(branches),
            predictions=self._starts[-1] if "logits" in model.graph else 0,
            pooled=len(task.prompts) if "pooled" in model.graph else 0,
            answered=len(task.answers),
            patched=len(task.answers) if task.ablation == "patch" else 0,
        )

    def run(self, start: ResumePoint) -> float:
        """Returns the share of the work that lay before `start`."""
        waves, by_mean = self._plan.waves, self._task.ablation == "mean"
        work = np.array([self._work(wave) for wave in waves])
        done = work[: start.wave].sum() + work[start.wave, : start.step].sum()
        means = self._means_beforehand() if by_mean and waves[0].packs != waves[-1].packs else None
        with progress_bar("Sweeping", work.sum() - done) as advance:
            for number, wave in list(enumerate(waves))[start.wave :]:
                branches = self._branches[wave.branches]
                own = Means({site for branch in branches for site in branch.sites}) if by_mean else None
                place = start if number == start.wave else ResumePoint(start.room, number)
                packs = self._embedded(wave, len(branches))
                if place.step:
                    self._resume_state.restore(self._state(packs, branches, place.step))
                edits = Patches(branches) if self._task.ablation == "patch" else Edits(branches, means or own)
                for step in range(place.step, self._steps):
                    self._step(step, packs, branches, edits)
                    advance(work[number, step])
                    after = ResumePoint(start.room, number, step + 1)
                    self._resume_state.save_if_due(after, self._state(packs, branches, step + 1))
                self._read_out(wave, packs, advance, work[number, -1])
                del packs
        return float(done / work.sum())

    def _means_beforehand(self) -> Means:
        """Where the prompts go in waves, no wave sees them all."""
        means = Means({site for branch in self._branches for site in branch.sites})
        waves = [wave for wave in self._plan.waves if wave.branches.start == 0]
        with progress_bar("Taking means", len(waves) * self._steps) as advance:
            for wave in waves:
                packs = self._embedded(wave, 0)
                for step in range(self._steps):
                    self._step(step, packs, (), Edits((), means))
                    advance(1)
        means.complete = True
        return means

    def _embedded(self, wave: Wave, branches: int) -> list[Pack]:
        graph, task = self._model.graph, self._task

        def filled(prompts: list[Sequence[int]], slots: int) -> Pack:
            width, in_parts = graph.streams * graph.width, self._plan.sizes.in_parts
            pack = Pack(list(map(len, prompts)), slots, width, self._device, in_parts)
            return embedded(graph, self._weights(), prompts, pack)

        packs = []
        for numbers in wave.packs:
            packs.append(pack := filled(prompts := [task.prompts[each] for each in numbers], 1 + branches))
            if task.ablation == "patch":
                pack.counterfactual = filled(others := [task.counterfactuals[each] for each in numbers], 1)
                pack.differs = torch.from_numpy(np.concatenate(prompts) != np.concatenate(others)).to(self._device)
        return packs

    def _weights(self) -> SweepWeights:
        return SweepWeights(self._model.weights, self._device)

    def _step(self, step: int, packs: list[Pack], branches: Sequence[Component], edits: Edits) -> None:
        forked, running, rows = _slots(branches, step - 1), _slots(branches, step), self._plan.sizes.tile_rows
        for pack in packs:
            pack.fork(slice(forked, running))
        sublayer = self._sublayers[step]
        while sublayer.output and edits.bypasses(running - 1, sublayer.output):
            running -= 1
            for pack in packs:
                pack.edited[running] = True
        # The runs that supply means or patches must pass each edit before the branches do.
        suppliers = packs if edits.observing else [pack.counterfactual for pack in packs if pack.counterfactual]
        first = [Tile(pack, slice(0, 1)) for pack in suppliers]
        rest = [tile for pack in packs for tile in pack.tiles(1 if edits.observing else 0, running, rows)]

        def suppliers_first(work: Callable[[Tile], object], tiles: Sequence[Tile]) -> None:
            in_turn(work, tiles[: len(first)])
            self._for_each(work, tiles[len(first) :])

        sublayer.run(Workbench(self._weights(), edits, self._plan.sizes.matrix_rows), first + rest, suppliers_first)
        if isinstance(edits, Patches):
            edits.forget()
        for pack in _with_counterfactuals(packs):
            self._require_finite(bool(pack.stream[0].isfinite().all()), sublayer.name)

    def _read_out(self, wave: Wave, packs: list[Pack], advance: Advance, work: float) -> None:
        graph, weights, sizes = self._model.graph, self._weights(), self._plan.sizes
        for pack in _with_counterfactuals(packs):
            for tile in pack.tiles(0, len(pack.stream), sizes.tile_rows):
                to_head(graph, weights, tile.stream)
            pack.stream = pack.stream[..., : graph.width].contiguous()
            pack.reset_unreached(graph.is_causal)
        for numbers, pack in zip(wave.packs, packs, strict=True):
            for op in graph.ops(Pool).values():
                self.effects.cosine_distance[wave.branches, numbers] = distances = cosine_distances(op, pack)
                self._require_finite_branches(wave.branches, "the pooled vector is", distances)
            if self._task.answers:
                self._read_answers(pack, wave.branches, numbers)
        if "logits" not in graph:
            advance(work)
            return
        for pack in packs:
            if self._task.positions == "last":
                pack.keep_last_rows()
            pack.stream[1:] -= pack.stream[0]
        readouts = [Readout(pack, graph.ops(Unembed)["logits"].cap, sizes.tile_rows) for pack in packs]
        slabs = slices(graph.vocab_size, sizes.vocabulary_rows)
        for slab in slabs:
            head = weights.matrix("logits", slab)
            for readout in readouts:
                readout.add(head, slab.start, self._for_each)
            advance(work / len(slabs))
        for numbers, readout in zip(wave.packs, readouts, strict=True):
            predictions = np.concatenate([np.arange(*self._starts[number : number + 2]) for number in numbers])
            self._keep(readout.effects(), wave.branches, predictions)

    def _read_answers(self, pack: Pack, branches: slice, numbers: list[int]) -> None:
        answers, cap = np.array(self._task.answers)[numbers], self._model.graph.ops(Unembed)["logits"].cap
        rows = self._weights().rows("logits", answers.ravel()).unflatten(0, answers.shape)
        differences = logit_differences(pack, rows, cap)
        self.effects.logit_diff[numbers] = differences[0]
        self.effects.logit_diff_change[branches, numbers] = differences[1:] - differences[0]
        if pack.counterfactual:
            self.effects.counterfactual_logit_diff[numbers] = logit_differences(pack.counterfactual, rows, cap)[0]

    def _keep(self, found: dict[str, Array], branches: slice, predictions: Array) -> None:
        self._require_finite(bool(np.isfinite(found["top_logprob"]).all()), "the logits")
        self._require_finite_branches(branches, "the logits are", found["kl"] + found["logit_l2"])
        for name, values in found.items():
            getattr(self.effects, name)[(branches, predictions) if values.ndim == 2 else predictions] = values

    def _require_finite_branches(self, branches: slice, what: str, effects: Array) -> None:
        for branch, row in zip(self._branches[branches], effects, strict=True):
            if not np.isfinite(row).all():
                raise InputError(f"{self._model.path}: with {branch.name} ablated, {what} not finite")

    def _require_finite(self, holds: bool, place: str) -> None:
        if not holds:
            raise InputError(f"{self._model.path}: the intact model is not finite from {place} on; verify the file")

    def _state(self, packs: list[Pack], branches: Sequence[Component], step: int) -> Iterator[Tensor]:
        """All that has been computed before the step, in small pieces."""
        for array in self.effects.arrays().values():
            yield from torch.from_numpy(array).view(-1).split(2**20)
        for pack in _with_counterfactuals(packs):
            yield pack.edited
            slots = min(_slots(branches, step - 1), len(pack.stream))
            yield from (tile.stream for tile in pack.tiles(0, slots, self._plan.sizes.tile_rows))
            yield from (slot for values in pack.carried.values() for slot in values[:slots])

    def _work(self, wave: Wave) -> list[int]:
        """The multiplications of each step, and then of the head."""
        graph, branches = self._model.graph, self._branches[wave.branches]
        numbers, counted = [number for pack in wave.packs for number in pack], np.diff(self._starts)
        tokens = sum(len(self._task.prompts[number]) for number in numbers)
        by_step = [tokens * sublayer.multiplications for sublayer in self._sublayers]
        by_step.append(int(counted[numbers].sum()) * graph.vocab_size * graph.width if "logits" in graph else 0)
        return [each * _slots(branches, step) for step, each in enumerate(by_step)]


def _with_counterfactuals(packs: list[Pack]) -> list[Pack]:
    return [*packs, *(pack.counterfactual for pack in packs if pack.counterfactual)]


def _slots(branches: Sequence[Component], step: int) -> int:
    """The intact run and the branches that have forked by that step."""
    return 1 + bisect_right(branches, step, key=lambda branch: branch.first_sublayer)
