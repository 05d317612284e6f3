"""The families that have a native reference."""

from typing import Any

from logitproof.families.bert import BERT, NOMIC_BERT
from logitproof.families.deepseek2 import DEEPSEEK_V2, DEEPSEEK_V3, GLM4_MOE_LITE
from logitproof.families.deepseek4.family import DEEPSEEK_V4
from logitproof.families.family import Family
from logitproof.families.gemma import GEMMA2, GEMMA3
from logitproof.families.gemma4.family import GEMMA4, GEMMA4_UNIFIED
from logitproof.families.glm4_moe import GLM4_MOE
from logitproof.families.gpt2 import GPT2
from logitproof.families.gpt_neox import GPT_NEOX
from logitproof.families.gpt_oss import GPT_OSS
from logitproof.families.granite import GRANITE, GRANITE_HYBRID, GRANITE_MOE, GRANITE_MOE_SHARED
from logitproof.families.lfm2 import LFM2, LFM2_MOE
from logitproof.families.llama import LLAMA, MISTRAL, MIXTRAL
from logitproof.families.mistral3 import MINISTRAL3
from logitproof.families.nemotron_h import NEMOTRON_H, NEMOTRON_H_MOE
from logitproof.families.olmo import OLMO2, OLMO3
from logitproof.families.phi3 import PHI3
from logitproof.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from logitproof.families.qwen35 import QWEN35, QWEN35_MOE
from logitproof.families.smollm3 import SMOLLM3

FAMILIES: tuple[Family[Any], ...] = (
    *(LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE, PHI3, GEMMA2, GEMMA3),
    *(QWEN35, QWEN35_MOE, GEMMA4, GEMMA4_UNIFIED, GPT_OSS, GLM4_MOE, MINISTRAL3, SMOLLM3, OLMO2, OLMO3),
    *(DEEPSEEK_V3, DEEPSEEK_V2, GLM4_MOE_LITE, NEMOTRON_H, NEMOTRON_H_MOE, LFM2, LFM2_MOE),
    *(GRANITE, GRANITE_MOE, GRANITE_MOE_SHARED, GRANITE_HYBRID, GPT2, GPT_NEOX, BERT, NOMIC_BERT, DEEPSEEK_V4),
)
MODEL_TYPES = tuple(dict.fromkeys(family.model_type for family in FAMILIES))
