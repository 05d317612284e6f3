"""Sizes in bytes, as people type and read them."""

import math
import re

from pydantic import ByteSize, TypeAdapter

from logitproof.errors import InputError


def parse_size(text: str | int) -> int:
    """Parses a size in bytes. G and GB are 10^9 bytes, and GiB is 2^30."""
    # pydantic stops at what it does not know, and would read 1,5G as one byte.
    plain = re.fullmatch(r"\d{1,18}(\.\d+)? ?([kmgt](i?b)?|b)?", str(text).strip(), re.IGNORECASE | re.ASCII)
    if not (size := int(TypeAdapter(ByteSize).validate_python(text)) if plain else 0):
        raise InputError(f"{text!r} is not a size; write one like 800M, 1.5G or 2GiB")
    return size


def readable_size(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def format_size(size: float) -> str:
    """Rounds a size up, and writes it in a form that `parse_size` reads."""
    return f"{math.ceil(size / 1e6)}M" if size < 1e10 else f"{math.ceil(size / 1e9)}G"
