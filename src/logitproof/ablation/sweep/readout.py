"""Compares each branch's logits with the intact ones, a slab of the vocabulary at a time.

A branch's logits are the intact ones plus a shift, and only the shift is multiplied out. So no large numbers cancel,
and a small KL keeps its digits in float32. Sums across slabs are kept in float64.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from logitproof.ablation.sweep.tile_pool import ForEach
from logitproof.ablation.sweep.tiles import Pack, Tile
from logitproof.engines.streamed.matrices import Matrix
from logitproof.formats.stored import Array
from logitproof.graph import torch_ops
from logitproof.graph.operators import Pool
from logitproof.graph.torch_ops import capped
from logitproof.results.measures import measure_of


@dataclass(frozen=True)
class Effects:
    """Holds what a sweep measures. An array that does not apply to the model or the task is empty."""

    kl: Array
    """This and the next three are `[branches, predictions]`, with the prompts end to end."""
    logit_l2: Array
    flipped: Array
    top_change: Array
    """This is the change in the log-probability of the intact run's top token."""
    top_token: Array
    """This and the next are the intact run's, as `[predictions]`."""
    top_logprob: Array
    cosine_distance: Array
    """This is the pooled vector's. It and the next are `[branches, prompts]`."""
    logit_diff_change: Array
    logit_diff: Array
    """The answer's logit less the wrong answer's in the intact run. This and the next are `[prompts]`."""
    counterfactual_logit_diff: Array

    @classmethod
    def blank(cls, branches: int, predictions: int, pooled: int = 0, answered: int = 0, patched: int = 0) -> "Effects":
        """The last three count the prompts that have a pooled vector, answers, and also a counterfactual."""
        kl, l2, change = np.zeros((3, branches, predictions), np.float32)
        intact = np.zeros(predictions, np.int64), np.zeros(predictions, np.float32)
        shapes = (branches, pooled), (branches, answered), answered, patched
        return cls(kl, l2, np.zeros(kl.shape, bool), change, *intact, *(np.zeros(x, np.float32) for x in shapes))

    def arrays(self) -> dict[str, Array]:
        return {name: values for name, values in vars(self).items() if values.size}

    def means(self) -> Array:
        """Returns each branch's mean of the measure that ranks."""
        arrays = self.arrays()
        return np.asarray(arrays[measure_of(arrays)].mean(axis=1, dtype=np.float64))


def logit_differences(pack: Pack, answer_rows: Tensor, cap: float | None) -> Array:
    """Returns `[slots, prompts]`. `answer_rows` has the output head's rows of each prompt's two answers."""
    logits = capped(torch.einsum("spd,pad->spa", pack.last_rows.double(), answer_rows.double()), cap)
    return np.asarray((logits[..., 0] - logits[..., 1]).cpu())


def cosine_distances(op: Pool, pack: Pack) -> Array:
    """Returns `[branches, prompts]`, from the rows that the output head would take."""
    vectors = torch.cat(
        [torch_ops.pool(op, None, rows) for rows in pack.stream.split(list(pack.lengths), dim=1)], dim=1
    )
    units = functional.normalize(vectors.double(), dim=-1)
    # This is 1 less the cosine, without the cancellation.
    return np.asarray((units[1:] - units[0]).square().sum(dim=-1).div(2).float().cpu())


def _exp_in_place(x: Tensor) -> Tensor:
    """Goes through exp2, which is three times as fast as PyTorch's exp on AMD processors."""
    return x.mul_(math.log2(math.e)).exp2_()


def _weighted_sums(shift: Tensor, weights: Tensor) -> Tensor:
    """Sums over the last axis of `[slots, tokens, vocabulary]`, without a second tensor of that size."""
    return (weights[:, None] @ shift.permute(1, 2, 0))[:, 0].T


class Readout:
    def __init__(self, pack: Pack, cap: float | None, tile_rows: int) -> None:
        """The pack holds the intact run's normalized stream, and each branch's difference from it."""
        self._pack, self._cap = pack, cap
        self._tiles = pack.tiles(1, len(pack.stream), tile_rows)

        def filled(value: float, *shape: int) -> Tensor:
            return pack.stream.new_full((*shape, pack.tokens), value, dtype=torch.float64)

        # `_mass` and `_expected_shift` are weighted by exp(intact logit - `_peak`).
        self._peak, self._mass, self._top = filled(-torch.inf), filled(0), filled(0).long()
        self._log_mass, self._best = filled(-torch.inf, 2, len(pack.stream))
        self._expected_shift, self._energy, self._at_top = filled(0, 3, len(pack.stream))

    def add(self, head: Matrix, first_token: int, for_each: ForEach) -> None:
        raw = head(self._pack.stream[0])
        logits = capped(raw, self._cap)
        peak, top = logits.max(dim=1)
        below, peak = logits - peak[:, None], peak.double()
        weights, leads, overall = _exp_in_place(below.clone()), peak > self._peak, self._peak.maximum(peak)
        old, new = (self._peak - overall).exp(), (peak - overall).exp()
        self._peak, self._top = overall, torch.where(leads, top + first_token, self._top)
        self._mass = self._mass * old + weights.sum(dim=1) * new
        token = torch.arange(self._pack.tokens, device=top.device)

        def add_shifts(tile: Tile) -> None:
            slots, shift = tile.slots, head(tile.stream).view(-1, *raw.shape)
            if self._cap:
                shift = capped(shift.add_(raw), self._cap).sub_(logits)
            self._energy[slots] += torch.linalg.vector_norm(shift, dim=2).double().square_()
            self._expected_shift[slots].mul_(old).add_(_weighted_sums(shift, weights) * new)
            ablated = shift.add_(below)
            self._at_top[slots] = torch.where(leads, ablated[:, token, top] + peak, self._at_top[slots])
            best = ablated.amax(dim=2)
            log_mass = _exp_in_place(ablated.sub_(best[..., None])).sum(dim=2).double().log_()
            best = best + peak
            self._best[slots] = self._best[slots].maximum(best)
            self._log_mass[slots] = self._log_mass[slots].logaddexp(log_mass + best)

        for_each(add_shifts, self._tiles)

    def effects(self) -> dict[str, Array]:
        """Returns the arrays of `Effects` that have a value for each prediction."""
        top_logprob = -self._mass.log()
        kl = self._log_mass - (self._peak - top_logprob) - self._expected_shift / self._mass
        # Clamping would hide minus infinity.
        kl = torch.where(kl.isfinite(), kl.clamp(min=0), torch.nan)
        change = self._at_top - self._log_mass - top_logprob
        flipped, length = self._best > self._at_top, self._energy.sqrt().float()
        by_slot = {"kl": kl.float(), "logit_l2": length, "flipped": flipped, "top_change": change.float()}
        found = {name: each[1:].cpu().numpy() for name, each in by_slot.items()}
        return found | {"top_token": self._top.cpu().numpy(), "top_logprob": top_logprob.cpu().numpy()}
