"""Finds the taps among the nodes of llama.cpp's graph, by the weights that they use or follow, or else by label."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cached_property

import numpy as np

from logitproof.engines.llamacpp.node import INPUT, NodeKey, ScaleAndMask
from logitproof.formats.stored import Array
from logitproof.graph import operators as ops
from logitproof.graph.compression import SelectTokens, SparseAttention
from logitproof.graph.rope import Rope
from logitproof.graph.step import Op, Step
from logitproof.graph.taps import layer_of, tap_name
from logitproof.model.model import NativeModel

_WITH_A_WEIGHT: dict[type[Op], str] = {
    ops.RmsNorm: "MUL",
    ops.Scale: "MUL",
    ops.Linear: "MUL_MAT",
    ops.HeadProduct: "MUL_MAT",
    ops.ExpertProduct: "MUL_MAT_ID",
    ops.CausalConvolution: "SSM_CONV",
}
_AFTER_A_WEIGHT: dict[type[Op], str] = {ops.Add: "ADD", ops.Multiply: "MUL", Rope: "ROPE"}
_LABELS: dict[type[Op], str] = {
    ops.Embed: "embd",
    ops.Scores: "kq",
    ops.Softmax: "kq_soft_max",
    ops.WeightedSum: "kqv",
    ops.ExpertSum: "ffn_moe_out",
    ops.Pool: "result_embd_pooled",
}
_CHOICES = ("ffn_moe_argsort", "ffn_moe_topk")
"""These nodes hold the chosen experts: the first where a router chooses, and the second where a table does."""


class Nodes:
    """Knows the node in which llama.cpp computes each tap of a model. There is none for a step that only copies."""

    def __init__(self, model: NativeModel, inside_attention: bool = True) -> None:
        """Flash attention has no nodes `inside_attention`, and with a cache they are in the order of its cells."""
        self.model, self._inside_attention = model, inside_attention
        # llama.cpp does not run an indexer that the file turns off.
        idle = model.graph.idle_taps(sys.maxsize)
        self.keys = {step.tap: key for step in model.graph.steps if step.tap not in idle and (key := self._key(step))}

    @cached_property
    def fused_columns(self) -> dict[str, Array]:
        """Returns the columns of each tap that is only a part of its node."""
        columns: dict[str, Array] = {}
        for stack in self.model.stacks(self.model.gguf_map).values():
            # Each expert has the same columns as the first.
            firsts = {name: rows for name, rows in stack.rows().items() if name in self._first_weights}
            columns |= {self._first_weights[name]: rows for name, rows in firsts.items() if len(firsts) > 1}
        return columns

    @cached_property
    def fused_widths(self) -> dict[str, int]:
        """Returns the width of the whole node, for each tap that is only a part of one."""
        stacks = self.model.stacks(self.model.gguf_map).values()
        firsts = ((self._first_weights.get(name), stack) for stack in stacks for name in stack.members)
        return {
            tap: sum(stack.members[name][0][0] for name in stack.members if name in self._first_weights)
            for tap, stack in firsts
            if tap in self.fused_columns
        }

    @cached_property
    def _first_weights(self) -> dict[str, str]:
        return {step.weights[0]: step.tap for step in self.model.graph.steps if step.weights}

    def _key(self, step: Step) -> NodeKey | None:
        op, layer, graph = step.op, layer_of(step.tap), self.model.graph
        label = self.model.family.llamacpp_labels.get(step.role)
        if label == "" or op.copies or step.tap == graph.output:
            return None
        if not self._inside_attention and op.per_head:
            return None
        if not self._inside_attention and isinstance(op, ops.WeightedSum):
            reader = graph.readers[step.tap][0]
            return (self.model.gguf_map.name(reader.tap), INPUT) if isinstance(reader.op, ops.Linear) else None
        if isinstance(op, ops.Route) and not label:
            label = "ffn_moe_weights" + ("_scaled" if op.scale != 1 else "_norm" if op.normalized else "")
        if step.role == "resid_post" and not (label or isinstance(op, ops.Norm)):
            # A control vector is added before this label.
            label = "l_out"
        if label and label.isupper():
            return self.model.gguf_map.name(step.tap), label
        if isinstance(op, SelectTokens):
            # Each block that shares a selection labels its node again.
            layer = layer_of(graph.readers[step.tap][-1].tap)
        if label := label or _LABELS.get(type(op)):
            return (label if layer is None else f"{label}-{layer}"), None
        if step.weights:
            adding = "ADD_ID" if isinstance(op, ops.Routed) else "ADD"
            operation = adding if step.weights[-1].endswith(".bias") else _WITH_A_WEIGHT.get(type(op))
            return (self.model.gguf_map.name(step.weights[-1]), operation) if operation else None
        operation, inputs = _AFTER_A_WEIGHT.get(type(op)), step.inputs
        if isinstance(op, ops.Activate):
            operation, first = "GATE" if len(inputs) > 1 else "FUNCTION", graph[inputs[0]]
            # Multiplying by a number does not hide which weight a node follows.
            inputs = first.inputs if isinstance(first.op, ops.Scale) and not first.weights else inputs[:1]
        weights = [name for tap in inputs for name in graph[tap].weights[-1:]]
        return (self.model.gguf_map.name(weights[-1]), f"then {operation}") if weights and operation else None


class TapFinder:
    """Turns the nodes of one decoded batch into taps, in the source's row order."""

    def __init__(
        self, nodes: Nodes, wanted: Collection[str], tokens: int, keys: int, show: Callable[[str, Array], None]
    ) -> None:
        self._nodes, self._graph, self._tokens, self._keys, self._show = nodes, nodes.model.graph, tokens, keys, show
        self._scores: Array | None = None
        self._choice: Array = np.empty(0, int)
        steps = [self._graph[tap] for tap in wanted if tap in nodes.keys]
        # The softmax node holds the scale and the mask that complete the scores.
        steps += [self._graph.readers[step.tap][0] for step in steps if isinstance(step.op, ops.Scores)]
        needed = {nodes.keys[step.tap] for step in steps}
        self.watched: dict[NodeKey, list[str]] = defaultdict(list)
        for tap, key in nodes.keys.items():
            if key in needed:
                self.watched[key].append(tap)
        for step in filter(self._routed, steps):
            routing = self._graph[tap_name(layer := layer_of(step.tap), "routing")]
            self.watched[f"{_CHOICES[len(routing.inputs) - 1]}-{layer}", None] = []

    def take(self, key: NodeKey, values: Array, softmax: ScaleAndMask | None) -> None:
        taps = self.watched[key]
        if key[0].startswith(_CHOICES):
            self._choice = values.reshape(-1, values.shape[-1])
        elif (key[1] or "").startswith("then") or (key[1] is None and len(taps) > 1):
            # Several nodes may follow one fused weight or have one label, and they come in the order of the steps.
            taps, self.watched[key] = taps[:1], taps[1:]
        for step in (self._graph[tap] for tap in taps):
            if isinstance(step.op, ops.Scores):
                self._scores = values[0]
            elif isinstance(step.op, ops.Pool):
                self._show(step.tap, values.reshape(1, -1))
            elif isinstance(step.op, ops.Softmax):
                self._show_attention(step, values[0], softmax)
            elif isinstance(step.op, SelectTokens):
                self._show(step.tap, self._selection(values, self._graph.widths[step.tap]))
            elif values.size == self._tokens * self._width(step):
                self._show(step.tap, self._columns(step, values, key[1] != INPUT))

    def _show_attention(self, step: Step, probs: Array, softmax: ScaleAndMask | None) -> None:
        if softmax and self._scores is not None:
            scale, mask = softmax
            with np.errstate(all="ignore"):
                scores = self._scores[..., : self._keys] * scale + mask[0, :, : self._tokens, : self._keys]
            self._scores = None
            self._show(step.inputs[0], scores)
        self._show(step.tap, probs[..., : self._keys])

    def _selection(self, cells: Array, width: int) -> Array:
        """llama.cpp lists cache cells in any order, and pads the list with cells that the causal mask hides."""
        cells, own = cells.reshape(self._tokens, -1), np.arange(self._keys - self._tokens, self._keys)[:, None]
        seen = np.sort(np.where(cells <= own, cells, -1), axis=1)[:, -width:]
        return np.pad(seen, ((0, 0), (width - seen.shape[1], 0)), constant_values=-1).astype(np.float32)

    def _routed(self, step: Step) -> ops.Routed | None:
        """Returns the operator whose choice of experts orders the tap's columns."""
        op = self._graph[step.inputs[0]].op if isinstance(step.op, ops.Activate) else step.op
        return op if isinstance(op, ops.Route | ops.ExpertProduct) else None

    def _width(self, step: Step) -> int:
        """Returns the width of the node that holds the tap. A node of another size has the name by chance."""
        if isinstance(step.op, ops.Route):
            return step.op.used
        slots = routed.used if (routed := self._routed(step)) else 1
        return slots * self._nodes.fused_widths.get(step.tap, self._graph.widths[step.tap] // slots)

    def _columns(self, step: Step, values: Array, is_own_node: bool) -> Array:
        heads_first = is_own_node and isinstance(step.op, ops.WeightedSum | ops.HeadProduct | SparseAttention)
        routed = self._routed(step)
        slots = (values.swapaxes(1, 2) if heads_first else values).reshape(
            self._tokens, routed.used if routed else 1, -1
        )
        if step.tap in self._nodes.fused_columns:
            slots = slots[..., self._nodes.fused_columns[step.tap]]
        if routed:
            # llama.cpp keeps a token's experts in the order of their shares.
            chosen = self._choice[:, : routed.used]
            if isinstance(routed, ops.Route):
                routing = np.zeros(self._graph.tap_shape(step.tap, self._tokens), slots.dtype)
                np.put_along_axis(routing, chosen, slots[..., 0], axis=1)
                return routing
            slots = np.take_along_axis(slots, chosen.argsort(axis=1)[..., None], axis=1)
        rows, order = slots.reshape(self._tokens, -1), self._nodes.model.gguf_order(step.tap)
        return rows if order is None else rows.take(order, axis=1)
