"""The second reference. It shares no arithmetic with the NumPy one, so a slip in either shows."""

import torch
from torch import Tensor
from torch.nn import functional

from logitproof.engines.base import Reference, Visit
from logitproof.formats.stored import Array
from logitproof.graph import torch_ops as op
from logitproof.graph.taps import EMBED_STAGE
from logitproof.model.model import Model


class TorchBackend(Reference):
    name = "torch"

    def run_stage(self, stage: int, entering: Array, visit: Visit, start: int | None = None) -> Array:
        step = _Stage(self.model, stage, visit)
        with torch.inference_mode():
            if stage == EMBED_STAGE:
                leaving = step.embed(entering)
            else:
                leaving = (step.head if stage == self.model.spec.layers else step.block)(_tensor(entering))
        result: Array = leaving.numpy()
        return result


def _tensor(values: Array) -> Tensor:
    return torch.from_numpy(values if min(values.strides) >= 0 else values.copy()).float()


class _Stage:
    def __init__(self, model: Model, stage: int, visit: Visit) -> None:
        self.spec, self.weights, self.stage, self.visit = model.spec, model.weights, stage, visit

    def embed(self, token_ids: Array) -> Tensor:
        return self.show("embed", self.spec.embed_scale * _tensor(self.weights.lazy["embed"].rows(token_ids)))

    def head(self, stream: Tensor) -> Tensor:
        logits = self.multiply("logits", self.normalize("final_norm", stream))
        return self.show("logits", op.capped(logits, self.spec.logit_cap))

    def block(self, stream: Tensor) -> Tensor:
        stream = self.show("resid_mid", stream + self.attend(self.normalize("attn_norm", stream)))
        normed = self.normalize("ffn_norm", stream)
        if self.spec.experts:
            written = self.mix_experts(normed)
        else:
            written = self.write("ffn", self.activate(self.project("gate", normed), self.project("up", normed)))
        return self.show("resid_post", stream + written)

    def attend(self, normed: Tensor) -> Tensor:
        spec = self.spec
        query, key, value = (self.project(role, normed) for role in ("q", "k", "v"))
        if spec.qk_norm:
            query, key = self.normalize("q_norm", query), self.normalize("k_norm", key)
        query, key = self.show("q_rope", self.rotate(query)), self.show("k_rope", self.rotate(key))
        affinity = torch.einsum("thd,shd->hts", self.heads(query), self.shared_heads(key)) * spec.attention_scale
        position = torch.arange(len(normed))
        hidden = op.hidden_keys(spec, self.stage, position, position)
        scores = self.show("scores", op.capped(affinity, spec.score_cap).masked_fill(hidden, -torch.inf))
        probs = self.show("probs", scores.softmax(dim=-1))
        context = torch.einsum("hts,shd->thd", probs, self.shared_heads(value)).flatten(1)
        return self.write("attn", self.show("context", context))

    def mix_experts(self, normed: Tensor) -> Tensor:
        routing = self.show("routing", op.routing_of(self.spec, self.project("router", normed)))
        # One row for each use of an expert, by token and then by expert.
        token, expert = op.chosen_experts(self.spec, routing).nonzero(as_tuple=True)
        uses = {int(each): (expert == each).nonzero().flatten() for each in expert.unique()}
        back = torch.cat(list(uses.values())).argsort()

        def by_expert(role: str, rows: Tensor) -> Tensor:
            return torch.cat([self.multiply(f"{role}.{each}", rows[use]) for each, use in uses.items()])[back]

        gate, up = (self.show(role, by_expert(role, normed[token]).view(len(normed), -1)) for role in ("gate", "up"))
        weighted = by_expert("ffn_out", self.activate(gate, up).reshape(len(token), -1)) * routing[token, expert, None]
        return self.show("ffn_out", torch.zeros_like(normed).index_add(0, token, weighted))

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.show("act", op.ACTIVATIONS[self.spec.activation](gate) * up)

    def write(self, sublayer: str, x: Tensor) -> Tensor:
        if self.spec.post_norms:
            return self.normalize(f"{sublayer}_out", self.project(f"{sublayer}_proj", x))
        return self.project(f"{sublayer}_out", x)

    def normalize(self, role: str, x: Tensor) -> Tensor:
        gain = _tensor(self.weights[self.spec.tap_in(self.stage, role)])
        normed = functional.rms_norm(x.unflatten(1, (-1, len(gain))), gain.shape, gain, self.spec.norm_epsilon)
        return self.show(role, normed.flatten(1))

    def project(self, role: str, x: Tensor) -> Tensor:
        return self.show(role, self.multiply(role, x))

    def multiply(self, weight: str, x: Tensor) -> Tensor:
        name = self.spec.tap_in(self.stage, weight)
        product = torch.cat([functional.linear(x, _tensor(slab)) for slab in self.weights.slabs(name)], dim=1)
        return product + _tensor(self.weights[f"{name}.bias"]) if f"{name}.bias" in self.weights else product

    def rotate(self, x: Tensor) -> Tensor:
        """The two halves of a head's rotated part are real and imaginary parts, which RoPE multiplies by a phase."""
        rotary = self.spec.rotary_at(self.stage)
        moving, still = self.heads(x).tensor_split([rotary.size], dim=-1)
        turned = torch.complex(*moving.chunk(2, dim=-1)) * op.phases(rotary, len(x))
        return torch.cat([turned.real, turned.imag, still], dim=-1).flatten(1)

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.spec.head_size))

    def shared_heads(self, x: Tensor) -> Tensor:
        return self.heads(x).index_select(1, torch.tensor(self.spec.head_map))

    def show(self, role: str, value: Tensor) -> Tensor:
        return _tensor(self.visit(self.spec.tap_in(self.stage, role), value.numpy()))
