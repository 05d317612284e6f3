"""The head sweep as each peer's users write it: one whole batched pass for each head, in float32.

python benchmarks/peers.py NAME CHECKPOINT PROMPTS.jsonl [EVERY]

It runs in an environment of its own, and prints the seconds that the sweep took and each head's KL.
EVERY takes only every so many heads. NAME `attribution` gives attribution patching's scores instead.
NAME `patching_hooks` or `patching_lens` gives each head's change of the logit difference in GPT-2. Its prompts must
have one length, and answers and counterfactuals as token ids.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers

Run = Callable[[tuple[int, int] | None], torch.Tensor]


def hooks(folder: str, ids: torch.Tensor, size: int) -> Run:
    return with_hooks(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), ids, size)


def with_hooks(model: Any, ids: torch.Tensor, size: int) -> Run:
    def run(place: tuple[int, int] | None) -> torch.Tensor:
        def zero(_: object, inputs: tuple[torch.Tensor]) -> None:
            if place:
                inputs[0][..., place[1] * size : (place[1] + 1) * size] = 0

        with model.model.layers[place[0] if place else 0].self_attn.o_proj.register_forward_pre_hook(zero):
            return model(ids, use_cache=False).logits

    return run


def nnsight(folder: str, ids: torch.Tensor, size: int) -> Run:
    from nnsight import NNsight

    model = NNsight(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))

    def run(place: tuple[int, int] | None) -> torch.Tensor:
        with model.trace(ids, use_cache=False):
            if place:
                model.model.layers[place[0]].self_attn.o_proj.input[..., place[1] * size : (place[1] + 1) * size] = 0
            logits = model.lm_head.output.save()
        return logits  # noqa: RET504

    return run


def transformer_lens(folder: str, ids: torch.Tensor, size: int) -> Run:
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(folder, device="cpu", dtype=torch.float32)

    def run(place: tuple[int, int] | None) -> torch.Tensor:
        def zero(z: torch.Tensor, hook: object) -> torch.Tensor:
            z[:, :, place[1]] = 0
            return z

        return model.run_with_hooks(ids, fwd_hooks=[(f"blocks.{place[0]}.attn.hook_z", zero)] if place else [])

    return run


PEERS = {peer.__name__: peer for peer in (hooks, nnsight, transformer_lens)}


@torch.no_grad()
def kls_of(run: Run, places: Iterable[Any]) -> list[float]:
    intact = run(None).log_softmax(dim=-1)
    shares = intact.exp()
    return [-run(place).log_softmax(dim=-1).sub_(intact).mul_(shares).sum(dim=-1).mean().item() for place in places]


def shares_of_bound(ours: Iterable[float], theirs: Iterable[float]) -> torch.Tensor:
    """How far each of our KLs is from the peer's, as a share of the 1e-5 + 0.1% that is allowed."""
    return torch.tensor([abs(a - b) / (1e-5 + 1e-3 * b) for a, b in zip(ours, theirs, strict=True)])


def attribution(model: Any, ids: torch.Tensor, size: int) -> list[float]:
    """Plain attribution patching: each head's output times the gradient there of the loss on the text."""
    outputs = []
    for block in model.requires_grad_(False).model.layers:
        block.self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0].requires_grad_()))
    gradients = torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, outputs)
    by_block = [(z * g).unflatten(-1, (-1, size)).sum(dim=(0, 1, 3)) for z, g in zip(outputs, gradients, strict=True)]
    return torch.cat(by_block).abs().tolist()


def logit_difference(logits: torch.Tensor, answers: torch.Tensor) -> torch.Tensor:
    answer, wrong_answer = logits[:, -1].gather(1, answers).T
    return (answer - wrong_answer).mean()


def patching_hooks(folder: str, ids: torch.Tensor, others: torch.Tensor, answers: torch.Tensor) -> Callable[..., Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    projections, heads = [block.attn.c_proj for block in model.transformer.h], model.config.n_head

    def measured(tokens: torch.Tensor) -> float:
        return logit_difference(model(tokens, use_cache=False, logits_to_keep=1).logits, answers).item()

    @torch.no_grad()
    def work(places: Iterable[tuple[int, int]] = product(range(len(projections)), range(heads))) -> list[float]:
        recorded, changes, intact = [], [], measured(ids)
        with ExitStack() as stack:
            for each in projections:
                stack.enter_context(each.register_forward_pre_hook(lambda _, inputs: recorded.append(inputs[0])))
            measured(others)

        def patch(layer: int, head: int, _: object, inputs: tuple[torch.Tensor]) -> None:
            inputs[0].chunk(heads, dim=-1)[head].copy_(recorded[layer].chunk(heads, dim=-1)[head])

        for layer, head in places:
            with projections[layer].register_forward_pre_hook(partial(patch, layer, head)):
                changes.append(measured(ids) - intact)
        return changes

    return work


def patching_lens(folder: str, ids: torch.Tensor, others: torch.Tensor, answers: torch.Tensor) -> Callable[..., Any]:
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.patching import get_act_patch_attn_head_out_all_pos

    model = TransformerBridge.boot_transformers(folder, device="cpu", dtype=torch.float32)

    @torch.no_grad()
    def work() -> list[float]:
        metric, (_, recorded) = partial(logit_difference, answers=answers), model.run_with_cache(others)
        patched = get_act_patch_attn_head_out_all_pos(model, ids, recorded, metric)
        return (patched - metric(model(ids))).flatten().tolist()

    return work


PATCHING = {peer.__name__: peer for peer in (patching_hooks, patching_lens)}


def main(name: str, folder: str, prompts: str, every: str = "1") -> None:
    config = transformers.AutoConfig.from_pretrained(folder)
    records = [json.loads(line) for line in Path(prompts).read_text().splitlines()]
    ids = torch.tensor([each["token_ids"] for each in records])
    if name in PATCHING:
        others = torch.tensor([each["counterfactual"] for each in records])
        work = PATCHING[name](folder, ids, others, torch.tensor([[x["answer"], x["wrong_answer"]] for x in records]))
    elif name == "attribution":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        work = partial(attribution, model, ids, config.head_dim)
    else:
        heads = list(product(range(config.num_hidden_layers), range(config.num_attention_heads)))
        work = partial(kls_of, PEERS[name](folder, ids, config.head_dim), heads[:: int(every)])
    start, effects = time.perf_counter(), work()
    print(json.dumps({"seconds": time.perf_counter() - start, "effects": effects}))


if __name__ == "__main__":
    main(*sys.argv[1:])
