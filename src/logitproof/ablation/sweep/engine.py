"""Runs a sweep layer by layer. A branch forks from the intact run at its first edit, and shares all weights with it."""

from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from logitproof.ablation.components import Component
from logitproof.ablation.sweep.edits import Edits, Means, Patches
from logitproof.ablation.sweep.plan import Plan, Wave, make_plan
from logitproof.ablation.sweep.readout import Effects, Readout, cosine_distances, logit_differences
from logitproof.ablation.sweep.resume_state import ResumePoint, ResumeState
from logitproof.ablation.sweep.sublayers import Sublayer, embedded, sublayers_of, to_head
from logitproof.ablation.sweep.terms import RunSetup
from logitproof.ablation.sweep.tile_pool import ForEach, in_turn, tile_pool
from logitproof.ablation.sweep.tiles import Pack, Tile
from logitproof.ablation.task import Task
from logitproof.engines.executor import run_to_end
from logitproof.engines.streamed.device import JITTER, Device
from logitproof.engines.streamed.weights import DeviceWeights
from logitproof.errors import InputError
from logitproof.formats.stored import Array, slices
from logitproof.graph.operators import Pool, Unembed
from logitproof.model.model import NativeModel
from logitproof.progress import Advance, progress_bar


@dataclass(frozen=True)
class SweepOutcome:
    effects: Effects
    waves: int
    resumed_share: float
    """This share of the work was done before an interruption."""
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
    model: NativeModel, task: Task, branches: Sequence[Component], device: Device, *, resume_path: Path | None = None
) -> SweepOutcome:
    """`branches` must be in the order of their first edits."""
    room, resume_state = device.budget - device.overhead(), ResumeState(resume_path)
    start = resume_state.place()
    if start is None or start.room > room + JITTER:
        start = ResumePoint(room)
    sublayers = sublayers_of(model.graph)
    plan = make_plan(model, sublayers, task, len(branches), start.room, device)
    # Each thread has a heap of its own, with its own slack.
    spare_tiles = 0 if device.is_cuda else (room - plan.room) // (2 * plan.tile_bytes)
    with device.computing(), tile_pool(spare_tiles) as for_each:
        run = _Sweep(model, sublayers, task, branches, plan, device, resume_state, for_each)
        resumed_share = run.run(replace(start, room=min(start.room, plan.room)))
        return SweepOutcome(run.effects, len(plan.waves), resumed_share, device.peak())


class _Sweep:
    """Each wave is one pass on the executor, which takes all its prompts and branches through a sublayer at once."""

    def __init__(
        self,
        model: NativeModel,
        sublayers: Sequence[Sublayer],
        task: Task,
        branches: Sequence[Component],
        plan: Plan,
        device: Device,
        resume_state: ResumeState,
        for_each: ForEach,
    ) -> None:
        self._model, self._task, self._branches, self._plan = model, task, branches, plan
        self._resume_state, self._for_each = resume_state, for_each
        # The plan has room for a sublayer's matrices, but for only one expert's at a time.
        self._weights = DeviceWeights(model.weights, device, plan.room, whole_matrices=True)
        self._starts = np.cumsum([0, *task.predictions])
        self._sublayers, self._steps = sublayers, len(sublayers)
        # A last sublayer without a state keeps the tokens apart, so an edit of its experts reaches no other token.
        ends_with_state = any(step.op.stateful for step in model.graph.sublayers[-1])
        self._last_spreading = self._steps - (1 if ends_with_state else 2)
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
            for number, wave in enumerate(waves[start.wave :], start.wave):
                place = start if number == start.wave else ResumePoint(start.room, number)
                run_to_end({number: self._pass(wave, place, means, advance)}, [self._weights.cache])
        return float(done / work.sum())

    def _pass(self, wave: Wave, start: ResumePoint, means: Means | None, advance: Advance) -> Generator[None]:
        branches, work = self._branches[wave.branches], self._work(wave)
        if self._task.ablation == "mean":
            means = means or Means(branches)
        edits = Patches(branches) if self._task.ablation == "patch" else Edits(branches, means)
        packs = self._embedded(wave, len(branches))
        if start.step:
            self._resume_state.restore(self._state(packs, branches, start.step))
        yield
        for step in range(start.step, self._steps):
            self._step(step, packs, branches, edits)
            advance(work[step])
            self._resume_state.save_if_due(replace(start, step=step + 1), self._state(packs, branches, step + 1))
            yield
        self._read_out(wave, packs, advance, work[-1])

    def _means_beforehand(self) -> Means:
        """Takes the means in passes of their own, because no wave sees all prompts."""
        means, waves = Means(self._branches), [wave for wave in self._plan.waves if wave.branches.start == 0]

        def intact_passes() -> Generator[None]:
            for wave in waves:
                packs = self._embedded(wave, 0)
                yield
                for step in range(self._steps):
                    self._step(step, packs, (), Edits((), means))
                    advance(1)
                    yield

        with progress_bar("Taking means", len(waves) * self._steps) as advance:
            run_to_end({"means": intact_passes()}, [self._weights.cache])
        means.complete = True
        return means

    def _embedded(self, wave: Wave, branches: int) -> list[Pack]:
        task, packs = self._task, []
        filled = partial(embedded, self._model.graph, self._weights, spare=self._plan.sizes.in_parts)
        for numbers in wave.packs:
            packs.append(pack := filled(prompts := [task.prompts[each] for each in numbers], 1 + branches))
            if task.ablation == "patch":
                pack.counterfactual = filled(others := [task.counterfactuals[each] for each in numbers], 1)
                pack.differs = pack.edited.new_tensor(np.concatenate(prompts) != np.concatenate(others))
        return packs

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

        sublayer.run(RunSetup(self._weights, edits, self._plan.sizes.matrix_rows), first + rest, suppliers_first)
        if isinstance(edits, Patches):
            edits.forget()
        for pack in _with_counterfactuals(packs):
            if step == self._last_spreading:
                pack.spread_edits(self._model.graph.is_causal)
            self._require_finite(bool(pack.stream[0].isfinite().all()), sublayer.name)

    def _read_out(self, wave: Wave, packs: list[Pack], advance: Advance, work: float) -> None:
        graph, weights, sizes = self._model.graph, self._weights, self._plan.sizes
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
        rows = self._weights.rows("logits", answers)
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
        """Yields all that has been computed before the step, in small pieces."""
        for array in self.effects.arrays().values():
            yield from torch.from_numpy(array).view(-1).split(2**20)
        for pack in _with_counterfactuals(packs):
            yield pack.edited
            slots = min(_slots(branches, step - 1), len(pack.stream))
            yield from (tile.stream for tile in pack.tiles(0, slots, self._plan.sizes.tile_rows))
            yield from (slot for values in pack.carried.values() for slot in values[:slots])

    def _work(self, wave: Wave) -> list[int]:
        """Counts the multiplications of each step, and then of the head."""
        graph, branches = self._model.graph, self._branches[wave.branches]
        numbers, counted = [number for pack in wave.packs for number in pack], np.diff(self._starts)
        tokens = sum(len(self._task.prompts[number]) for number in numbers)
        by_step = [tokens * sublayer.multiplications for sublayer in self._sublayers]
        by_step.append(int(counted[numbers].sum()) * graph.vocab_size * graph.width if "logits" in graph else 0)
        return [each * _slots(branches, step) for step, each in enumerate(by_step)]


def _with_counterfactuals(packs: list[Pack]) -> list[Pack]:
    return [*packs, *(pack.counterfactual for pack in packs if pack.counterfactual)]


def _slots(branches: Sequence[Component], step: int) -> int:
    """Counts the intact run and the branches that have forked by that step."""
    return 1 + bisect_right(branches, step, key=lambda branch: branch.first_sublayer)
