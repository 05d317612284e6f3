"""Ablation the slow way: one component and one prompt at a time, by edits to the NumPy reference in float64."""

import numpy as np

from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.graph.operators import Add
from logitproof.results.logits import log_probabilities


def plain_effects(model, prompts, names, by_mean=False):
    """For each of kl, logit_l2, flipped and top_change, an array of `[components, tokens]`.

    With pooling, there is also cosine_distance, as `[components, prompts]`.
    """
    reference, graph = NumpyBackend(model, "float64"), model.graph
    traces = [reference.trace(prompt) for prompt in prompts]
    intact = {tap: np.concatenate([each[tap] for each in traces]) for tap in traces[0] if traces[0][tap].ndim == 2}

    def usual(rows):
        return rows.mean(axis=0) if by_mean and len(rows) else 0

    def uses(routing, expert):
        return np.nonzero(routing)[1].reshape(len(routing), -1) == expert

    def ablated(name, prompt):
        seen = {}

        def visit(tap, values):
            values = values.copy()
            for part in filter(None, name.split("+")):
                _, layer, kind, index = [*part.split("."), "", ""][:4]
                block = f"blk.{layer}."
                # Where a norm or a factor follows the additions, that stays.
                only_adds = graph[block + "resid_post"].op == Add()
                if not kind and not only_adds and tap in (block + "attn_out", block + "ffn_out", block + "layer_out"):
                    values[:] = usual(intact[tap])
                if not kind and only_adds and tap == block + "resid_post":
                    before = f"blk.{int(layer) - 1}.resid_post" if int(layer) else "embed"
                    values = seen[before] + usual(intact[tap] - intact[before])
                if tap == block + ("conv" if kind == "conv" else f"{kind}_out"):
                    values[:] = usual(intact[tap])
                if kind == "head" and tap == block + "context":
                    attending = next(
                        graph[block + x].op for x in ("scores", "scan", "rotated_context") if block + x in graph
                    )
                    size = values.shape[1] // len(getattr(attending, "head_map", None) or attending.key_heads)
                    columns = slice(int(index) * size, (int(index) + 1) * size)
                    values[:, columns] = usual(intact[tap][:, columns])
                if kind == "expert" and tap == block + "act":
                    ours, all_uses = (
                        each.reshape(len(each), graph[block + "routing"].op.used, -1) for each in (values, intact[tap])
                    )
                    mean = usual(all_uses[uses(intact[block + "routing"], int(index))])
                    ours[uses(seen[block + "routing"], int(index))] = mean
            seen[tap] = values
            return values

        reference.forward(prompt, visit)
        return {tap: seen[tap] for tap in graph.outputs}

    runs, effects = [[ablated(name, prompt) for prompt in prompts] for name in names], {}
    outputs = {tap: np.array([np.concatenate([each[tap] for each in run]) for run in runs]) for tap in graph.outputs}
    if "pooled" in outputs:
        lengths = np.linalg.norm(outputs["pooled"], axis=2) * np.linalg.norm(intact["pooled"], axis=1)
        effects["cosine_distance"] = 1 - (outputs["pooled"] * intact["pooled"]).sum(axis=2) / lengths
    if (logits := outputs.get("logits")) is None:
        return effects
    expected, top = log_probabilities(intact["logits"]), intact["logits"].argmax(axis=1)
    gap = expected - log_probabilities(logits)
    return effects | {
        "kl": (np.exp(expected) * gap).sum(axis=2),
        "logit_l2": np.linalg.norm(logits - intact["logits"], axis=2),
        "flipped": logits.argmax(axis=2) != top,
        "top_change": -gap[:, np.arange(len(top)), top],
    }
