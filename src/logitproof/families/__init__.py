"""The families that have a native reference."""

from logitproof.families.gemma import GEMMA2, GEMMA3
from logitproof.families.llama import LLAMA, MISTRAL, MIXTRAL
from logitproof.families.phi3 import PHI3
from logitproof.families.qwen import QWEN2, QWEN3, QWEN3_MOE

FAMILIES = (LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE, PHI3, GEMMA2, GEMMA3)
