"""Ablation the slow way: one component and one prompt at a time, by edits to the NumPy reference in float64."""

import numpy as np

from logitproof.ablation.task import Task
from logitproof.engines.numpy_backend import NumpyBackend
from logitproof.graph.operators import Add
from logitproof.results.logits import log_probabilities


def task_of(prompts, ablation="zero", positions="all", answered=True):
    """Gives each prompt two answers, and a counterfactual that differs at every third token from the middle on."""
    others = [
        [
            3 + (7 * token) % 290 if at in range(len(prompt) // 2, len(prompt), 3) else token
            for at, token in enumerate(prompt)
        ]
        for prompt in prompts
    ]
    answers = [(20 + number, 200 - number) for number in range(len(prompts))] if answered else ()
    return Task(prompts, ablation, positions, answers, others if ablation == "patch" else ())


def plain_effects(model, task, names):
    """For each of kl, logit_l2, flipped and top_change, an array of `[components, tokens]`.

    With pooling, there is also cosine_distance, as `[components, prompts]`. So it is for logit_diff_change.
    """
    reference, graph = NumpyBackend(model, "float64"), model.graph
    prompts, by_mean = task.prompts, task.ablation == "mean"
    traces = [reference.trace(prompt) for prompt in prompts]
    others = [reference.trace(prompt) for prompt in task.counterfactuals] or [None] * len(prompts)
    intact = {tap: np.concatenate([each[tap] for each in traces]) for tap in traces[0] if traces[0][tap].ndim == 2}

    def mean_or_zero(rows):
        return rows.mean(axis=0) if by_mean and len(rows) else 0

    def uses(routing, expert):
        return np.nonzero(routing)[1].reshape(len(routing), -1) == expert

    def added_by(expert, step, values):
        """Returns the expert's term of the step that sums the experts."""
        act, routing, shares = (values[step.inputs[at]] for at in (0, 1, -1))
        own = (act.reshape(len(act), step.op.used, -1) * uses(routing, expert)[..., None]).sum(axis=1)
        bias = model.weights[name] if (name := f"{step.weights[expert]}.bias") in model.weights else 0
        return shares[:, [expert]] * (own @ model.weights[step.weights[expert]].T + bias)

    def ablated(name, prompt, other):
        seen = {}

        def usual(of):
            return of(other) if other else mean_or_zero(of(intact))

        def visit(tap, values):
            values = values.copy()
            for part in filter(None, name.split("+")):
                _, layer, kind, index = [*part.split("."), "", ""][:4]
                block = f"blk.{layer}."
                # Where a norm or a factor follows the additions, that stays.
                only_adds = graph[block + "resid_post"].op == Add()
                if not kind and not only_adds and tap in (block + "attn_out", block + "ffn_out", block + "layer_out"):
                    values[:] = usual(lambda run: run[tap])
                if not kind and only_adds and tap == block + "resid_post":
                    before = f"blk.{int(layer) - 1}.resid_post" if int(layer) else "embed"
                    values = seen[before] + usual(lambda run, before=before: run[tap] - run[before])
                if tap == block + ("conv" if kind == "conv" else f"{kind}_out"):
                    values[:] = usual(lambda run: run[tap])
                if kind == "head" and tap == block + "context":
                    attending = next(
                        graph[block + x].op for x in ("scores", "scan", "rotated_context") if block + x in graph
                    )
                    size = values.shape[1] // len(getattr(attending, "head_map", None) or attending.key_heads)
                    columns = slice(int(index) * size, (int(index) + 1) * size)
                    values[:, columns] = usual(lambda run, columns=columns: run[tap][:, columns])
                if kind == "expert" and other and graph[tap].inputs[0] == block + "act":
                    values += added_by(int(index), graph[tap], other) - added_by(int(index), graph[tap], seen)
                if kind == "expert" and not other and tap == block + "act":
                    ours, all_uses = (
                        each.reshape(len(each), graph[block + "routing"].op.used, -1) for each in (values, intact[tap])
                    )
                    mean = mean_or_zero(all_uses[uses(intact[block + "routing"], int(index))])
                    ours[uses(seen[block + "routing"], int(index))] = mean
            seen[tap] = values
            return values

        reference.forward(prompt, visit)
        return {tap: seen[tap] for tap in graph.outputs}

    runs, effects = [[ablated(name, *pair) for pair in zip(prompts, others, strict=True)] for name in names], {}
    outputs = {tap: np.array([np.concatenate([each[tap] for each in run]) for run in runs]) for tap in graph.outputs}
    if "pooled" in outputs:
        lengths = np.linalg.norm(outputs["pooled"], axis=2) * np.linalg.norm(intact["pooled"], axis=1)
        effects["cosine_distance"] = 1 - (outputs["pooled"] * intact["pooled"]).sum(axis=2) / lengths
    if (logits := outputs.get("logits")) is None:
        return effects
    whole, last = intact["logits"], np.cumsum([len(prompt) for prompt in prompts]) - 1

    def difference(logits):
        answer, wrong_answer = np.transpose(task.answers)
        return logits[..., last, answer] - logits[..., last, wrong_answer]

    if task.answers:
        effects |= {"logit_diff": difference(whole), "logit_diff_change": difference(logits) - difference(whole)}
        if task.counterfactuals:
            effects["counterfactual_logit_diff"] = difference(np.concatenate([each["logits"] for each in others]))
    if task.positions == "last":
        whole, logits = whole[last], logits[:, last]
    expected, top = log_probabilities(whole), whole.argmax(axis=1)
    gap = expected - log_probabilities(logits)
    return effects | {
        "kl": (np.exp(expected) * gap).sum(axis=2),
        "logit_l2": np.linalg.norm(logits - whole, axis=2),
        "flipped": logits.argmax(axis=2) != top,
        "top_change": -gap[:, np.arange(len(top)), top],
    }
