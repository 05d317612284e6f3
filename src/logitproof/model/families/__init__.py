"""The families that have a native reference."""

from logitproof.model.families.gemma import GEMMA2, GEMMA3
from logitproof.model.families.llama import LLAMA, MISTRAL, MIXTRAL
from logitproof.model.families.phi3 import PHI3
from logitproof.model.families.qwen import QWEN2, QWEN3, QWEN3_MOE

FAMILIES = (LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE, PHI3, GEMMA2, GEMMA3)
