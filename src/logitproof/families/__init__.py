"""The families that have a native reference."""

from typing import Any

from logitproof.families.deepseek2 import DEEPSEEK_V2, DEEPSEEK_V3
from logitproof.families.family import Family
from logitproof.families.gemma import GEMMA2, GEMMA3
from logitproof.families.gpt2 import GPT2
from logitproof.families.lfm2 import LFM2
from logitproof.families.llama import LLAMA, MISTRAL, MIXTRAL
from logitproof.families.phi3 import PHI3
from logitproof.families.qwen import QWEN2, QWEN3, QWEN3_MOE

FAMILIES: tuple[Family[Any], ...] = (
    *(LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE, PHI3, GEMMA2, GEMMA3),
    *(GPT2, LFM2, DEEPSEEK_V3, DEEPSEEK_V2),
)
