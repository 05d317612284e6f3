"""The sizes of the small models that tests use, drawn from a seed."""

from random import Random

CONTEXT = 96
VOCABULARY = 512


class TinySizes:
    """A family's `tiny` takes the sizes of its own layers from here."""

    def __init__(self, random: Random, *, wide: bool = False, portable: bool = False) -> None:
        """`wide` makes every row a multiple of 256, which K-quants need.

        `portable` gives heads of at least 32 elements and a context of 1,024, which many engines need.
        """
        self.vocab_size, self.context_length = VOCABULARY, 1024 if portable else CONTEXT
        self.width = 256 if wide else 128 if portable else random.choice([64, 96, 128])
        heads = [(4, 2)] if portable else [(6, 2), (6, 3)] if self.width == 96 else [(4, 2), (8, 2)]
        self.heads, self.kv_heads = random.choice(heads)
        self.head_size, self.window = self.width // self.heads, random.randint(5, 20)
        self.rope = {"rope_type": "default", "rope_theta": random.choice([1e4, 5e4, 5e5])}
        original = {"original_max_position_embeddings": self.context_length // 4}
        self.yarn = self.rope | {"rope_type": "yarn", "factor": 4.0, **original}
        self.ffn_width = 256 if wide else random.choice([64, 96])
        self.layers, self.epsilon = random.randint(2, 4), random.choice([1e-5, 1e-6])
        self.key_heads, self.state_size = random.choice([1, 2, 4]), random.choice([16, 32])
        self.experts_used, self.expert_width = random.randint(2, 3), random.choice([32, 64])
        self.more_layers, self.convolution_length = random.randint(4, 5), random.randint(3, 5)
        self.experts = {"num_experts_per_tok": self.experts_used, "moe_intermediate_size": self.expert_width}
        groups = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
        self.grouped_experts = self.experts | groups
