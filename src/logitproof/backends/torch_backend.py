"""The second reference. It shares no arithmetic with the NumPy one, so a slip in either shows."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from logitproof.backends.base import Backend, Visit
from logitproof.formats.stored import Array
from logitproof.model.model import Model
from logitproof.model.taps import tap_name

# Weights are read-only maps of the file, and nothing here writes to them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


class TorchBackend(Backend):
    name = "torch"
    editable = True

    def _forward(self, token_ids: Sequence[int], visit: Visit, wanted: frozenset[str], start: int | None) -> None:
        def show(tap: str, value: Tensor) -> Tensor:
            return _tensor(visit(tap, value.numpy())) if tap in wanted else value

        with torch.inference_mode():
            _Pass(self.model, show, len(token_ids)).run(torch.tensor(token_ids))


def _tensor(values: Array) -> Tensor:
    return torch.from_numpy(values if min(values.strides) >= 0 else values.copy()).float()


class _Pass:
    def __init__(self, model: Model, show: Callable[[str, Tensor], Tensor], length: int) -> None:
        self.spec, self.weights, self.show = model.spec, model.weights, show
        position = torch.arange(length, dtype=torch.float64)
        exponent = torch.arange(0, self.spec.head_size, 2, dtype=torch.float64) / self.spec.head_size
        period = self.spec.rope_base**exponent * torch.tensor(self.spec.rope_factors, dtype=torch.float64)
        self.phase = torch.exp(1j * position[:, None, None] / period).to(torch.complex64)
        self.hidden = torch.full((length, length), self.spec.causal).triu(diagonal=1)

    def run(self, token_ids: Tensor) -> None:
        stream = self.show("embed", _tensor(self.weights.lazy["embed"].rows(token_ids.numpy())))
        for layer in range(self.spec.layers):
            stream = self.block(layer, stream)
        self.project("logits", self.normalize("final_norm", stream))

    def block(self, layer: int, stream: Tensor) -> Tensor:
        def at(role: str) -> str:
            return tap_name(layer, role)

        normed = self.normalize(at("attn_norm"), stream)
        query, key, value = (self.project(at(role), normed) for role in ("q", "k", "v"))
        query = self.show(at("q_rope"), self.rotate(query))
        key = self.show(at("k_rope"), self.rotate(key))
        affinity = torch.einsum("thd,shd->hts", self.heads(query), self.shared_heads(key))
        scores = self.show(at("scores"), (affinity * self.spec.head_size**-0.5).masked_fill(self.hidden, -torch.inf))
        probs = self.show(at("probs"), scores.softmax(dim=-1))
        context = self.show(at("context"), torch.einsum("hts,shd->thd", probs, self.shared_heads(value)).flatten(1))
        stream = self.show(at("resid_mid"), stream + self.project(at("attn_out"), context))

        normed = self.normalize(at("ffn_norm"), stream)
        gate, up = (self.project(at(role), normed) for role in ("gate", "up"))
        act = self.show(at("act"), functional.silu(gate) * up)
        return self.show(at("resid_post"), stream + self.project(at("ffn_out"), act))

    def normalize(self, tap: str, x: Tensor) -> Tensor:
        gain = _tensor(self.weights[tap])
        return self.show(tap, functional.rms_norm(x, gain.shape, gain, self.spec.norm_epsilon))

    def project(self, tap: str, x: Tensor) -> Tensor:
        bias = _tensor(self.weights[f"{tap}.bias"]) if f"{tap}.bias" in self.weights else None
        return self.show(tap, functional.linear(x, _tensor(self.weights[tap]), bias))

    def rotate(self, x: Tensor) -> Tensor:
        """A head's two halves are the real and imaginary parts of numbers that RoPE multiplies by a phase."""
        turned = torch.complex(*self.heads(x).chunk(2, dim=-1)) * self.phase
        return torch.cat([turned.real, turned.imag], dim=-1).flatten(1)

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.spec.head_size))

    def shared_heads(self, x: Tensor) -> Tensor:
        return self.heads(x).index_select(1, torch.tensor(self.spec.head_map))
