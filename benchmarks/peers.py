"""The head sweep as each peer's users write it: one whole batched pass for each head, in float32.

python benchmarks/peers.py NAME CHECKPOINT PROMPTS.jsonl

It runs in an environment of its own, and prints the seconds that the sweep took and each head's KL.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

Run = Callable[[tuple[int, int] | None], torch.Tensor]


def hooks(folder: str, ids: torch.Tensor, size: int) -> Run:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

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


def main(name: str, folder: str, prompts: str) -> None:
    config = transformers.AutoConfig.from_pretrained(folder)
    ids = torch.tensor([json.loads(line)["token_ids"] for line in Path(prompts).read_text().splitlines()])
    run, kls = PEERS[name](folder, ids, config.head_dim), []
    start = time.perf_counter()
    with torch.no_grad():
        intact = run(None).log_softmax(dim=-1)
        shares = intact.exp()
        for layer in range(config.num_hidden_layers):
            for head in range(config.num_attention_heads):
                gap = run((layer, head)).log_softmax(dim=-1).sub_(intact)
                kls.append(-gap.mul_(shares).sum(dim=-1).mean().item())
    print(json.dumps({"seconds": time.perf_counter() - start, "kl": kls}))


if __name__ == "__main__":
    main(*sys.argv[1:])
