"""Sweeps a family with no native reference in transformers. Each branch forks from the intact run at its block."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from logitproof.ablation.components import Component
from logitproof.ablation.settings import AblateSettings
from logitproof.ablation.sweep.engine import SweepOutcome
from logitproof.ablation.sweep.readout import Effects
from logitproof.ablation.task import Task
from logitproof.engines.any_family.network import PassState
from logitproof.engines.any_family.passes import head_logits
from logitproof.engines.any_family.tapped import TappedNetwork, TapVisit
from logitproof.engines.executor import run_to_end
from logitproof.engines.streamed.device import Device
from logitproof.errors import InputError
from logitproof.formats.stored import slices
from logitproof.graph.taps import EMBED_STAGE, layer_of
from logitproof.graph.weights import KEPT_BYTES
from logitproof.model.model import ModelFiles
from logitproof.progress import Advance, progress_bar
from logitproof.verify.network.opening import open_network

_INNER_KINDS = ("head", "conv", "expert", "shared", "neuron")
_LOGITS_AT_ONCE = 2**20


class NetworkSweeper:
    def __init__(self, model: ModelFiles, source: ModelFiles | None, settings: AblateSettings) -> None:
        _require_possible(model, settings)
        self._network = network = TappedNetwork(*open_network(model, source), model)
        self.outline, self.notes = network.outline, network.notes

    def sweep(self, task: Task, branches: Sequence[Component], device: Device) -> SweepOutcome:
        waves = slices(len(branches), _branches_at_once(self._network, task, device))
        run = _NetworkSweep(self._network, task, branches)
        work = len(task.prompts) * sum(self.outline.layers + 1 - each.layer for each in branches)
        with device.computing(), progress_bar("Sweeping", work) as advance:
            for wave in waves:
                run_to_end({"wave": run.one_wave(range(len(branches))[wave], advance)}, [self._network.lazy.cache])
            return SweepOutcome(run.effects, len(waves), 0.0, device.peak())


def _require_possible(model: ModelFiles, settings: AblateSettings) -> None:
    """Refuses what takes the steps inside a sublayer, or our own arithmetic."""
    words = {word for item in settings.components for name in item.split("+") for word in name.strip().split(".")}
    refused = [f"--components {kind}" for kind in _INNER_KINDS if kind in words]
    if settings.top:
        refused.append("--top")
    if settings.device != "cpu":
        refused.append(f"--device {settings.device}")
    if refused:
        raise InputError(
            f"{model.path} is of no native family, which {' and '.join(refused)} would need; "
            "its layer, attn and ffn can be swept in full on the device cpu"
        )


def _branches_at_once(network: TappedNetwork, task: Task, device: Device) -> int:
    """Every wave takes all prompts, so that it can take their means."""
    outline, lengths = network.outline, list(map(len, task.prompts))
    branch = 4 * network.streams * outline.width * sum(lengths)
    heads = getattr(network.lazy.config.get_text_config(), "num_attention_heads", 1)
    logits, scores = outline.vocab_size * max(task.predictions), heads * max(lengths) ** 2
    weights = min(KEPT_BYTES, sum(each.decoded_bytes for each in network.lazy.tensors.values()))
    # The intact run, the counterfactuals and what a block records of them take as much as six branches.
    fixed = weights + 6 * branch + 4 * 3 * max(logits, scores)
    room = device.budget - device.overhead() - fixed
    # The estimate is generous, so only a budget that the user gave is held to it.
    if device.memory and room < branch:
        raise device.too_small("this sweep", fixed + branch)
    return max(1, room // branch)


@dataclass
class _Prompt:
    """Holds the states of one prompt's runs between two blocks."""

    token_ids: Sequence[int]
    other_ids: Sequence[int] | None
    intact: PassState | None = None
    counterfactual: PassState | None = None
    branches: dict[int, PassState | None] = field(default_factory=dict)
    recorded: dict[str, Tensor] = field(default_factory=dict)
    """The taps of the last block that are to be replaced, on the counterfactual if there is one."""

    def record(self, tap: str, rows: Tensor) -> None:
        self.recorded[tap] = rows.clone()


class _NetworkSweep:
    def __init__(self, network: TappedNetwork, task: Task, branches: Sequence[Component]) -> None:
        self._network, self._task, self._branches = network, task, branches
        self._starts = np.cumsum([0, *task.predictions])
        patched = len(task.answers) if task.ablation == "patch" else 0
        self.effects = Effects.blank(len(branches), self._starts[-1], answered=len(task.answers), patched=patched)

    def one_wave(self, wave: range, advance: Advance) -> Generator[None]:
        others = self._task.counterfactuals if self._task.ablation == "patch" else [None] * len(self._task.prompts)
        prompts = [_Prompt(*pair) for pair in zip(self._task.prompts, others, strict=True)]
        taps = {number: [site.tap for site in self._branches[number].sites] for number in wave}
        for stage in range(EMBED_STAGE, self._network.outline.layers):
            edited = {tap for own in taps.values() for tap in own if layer_of(tap) == stage}
            for prompt in prompts:
                prompt.branches |= {number: prompt.intact for number in wave if self._branches[number].layer == stage}
                self._run_unedited(prompt, stage, edited)
            means = {tap: torch.cat([x.recorded[tap] for x in prompts]).double().mean(dim=0).float() for tap in edited}
            for prompt in prompts:
                values = {"zero": dict.fromkeys(edited, torch.zeros(())), "mean": means, "patch": prompt.recorded}
                edits = {tap: partial(_filled, each) for tap, each in values[self._task.ablation].items()}
                for number, state in prompt.branches.items():
                    own = {tap: edits[tap] for tap in taps[number] if tap in edited}
                    prompt.branches[number] = self._run(prompt.token_ids, stage, state, own)
                    advance(1)
            yield
        for number, prompt in enumerate(prompts):
            self._read_out(number, prompt, advance)

    def _run(
        self, token_ids: Sequence[int], stage: int, state: PassState | None, visits: Mapping[str, TapVisit]
    ) -> PassState:
        with self._network.visiting(visits):
            return self._network.lazy.run_stage(token_ids, stage, state)

    def _run_unedited(self, prompt: _Prompt, stage: int, edited: set[str]) -> None:
        prompt.recorded = {}
        recording = {tap: partial(prompt.record, tap) for tap in edited}
        prompt.intact = self._run(prompt.token_ids, stage, prompt.intact, {} if prompt.other_ids else recording)
        if prompt.other_ids:
            prompt.counterfactual = self._run(prompt.other_ids, stage, prompt.counterfactual, recording)

    def _read_out(self, number: int, prompt: _Prompt, advance: Advance) -> None:
        effects, answers = self.effects, self._task.answers
        counted, first = self._task.predictions[number], self._starts[number]

        def logits_of(token_ids: Sequence[int], state: PassState | None, model: str) -> Tensor:
            assert state
            logits = head_logits(self._network.lazy, token_ids, state, counted)
            if not logits.isfinite().all():
                raise InputError(f"{self._network.path}: {model}, the logits are not finite")
            return logits

        def lead(logits: Tensor) -> float:
            right, wrong = logits[-1, list(answers[number])].tolist()
            return float(right - wrong)

        intact = logits_of(prompt.token_ids, prompt.intact, "in the intact model")
        if answers:
            effects.logit_diff[number] = lead(intact)
        if answers and prompt.other_ids:
            other = logits_of(prompt.other_ids, prompt.counterfactual, "in the intact model")
            effects.counterfactual_logit_diff[number] = lead(other)
        # A patch changes nothing before the first token that differs, though kernels may round those rows otherwise.
        differs = np.not_equal(prompt.token_ids, prompt.other_ids or -1)
        unreached = torch.from_numpy(differs.cumsum() == 0)[-counted:]
        for branch, state in prompt.branches.items():
            ablated = logits_of(prompt.token_ids, state, f"with {self._branches[branch].name} ablated")
            ablated[unreached] = intact[unreached]
            for rows in slices(counted, max(1, _LOGITS_AT_ONCE // intact.shape[1])):
                self._compare(branch, slice(first + rows.start, first + rows.stop), intact[rows], ablated[rows])
            if answers:
                effects.logit_diff_change[branch, number] = lead(ablated) - lead(intact)
            advance(1)

    def _compare(self, branch: int, predictions: slice, intact: Tensor, ablated: Tensor) -> None:
        effects, top = self.effects, intact.argmax(dim=1, keepdim=True)
        expected, found = (each.log_softmax(dim=1, dtype=torch.float64) for each in (intact, ablated))
        effects.top_token[predictions], effects.top_logprob[predictions] = top[:, 0], expected.gather(1, top)[:, 0]
        effects.kl[branch, predictions] = (expected.exp() * (expected - found)).sum(dim=1).clamp(min=0)
        effects.logit_l2[branch, predictions] = (ablated - intact).norm(dim=1)
        effects.flipped[branch, predictions] = ablated.amax(dim=1) > ablated.gather(1, top)[:, 0]
        effects.top_change[branch, predictions] = (found.gather(1, top) - expected.gather(1, top))[:, 0]


def _filled(values: Tensor, rows: Tensor) -> Tensor:
    return values.expand_as(rows)
