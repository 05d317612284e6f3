"""The families that have a native reference."""

from logitproof.model.families.llama import LLAMA

FAMILIES = (LLAMA,)
