"""Sizes in bytes, as people type and read them."""

import math

from pydantic import ByteSize, TypeAdapter, ValidationError

from logitproof.errors import InputError


def parse_size(text: str | int) -> int:
    """G and GB are 10^9 bytes, and GiB is 2^30."""
    try:
        size = int(TypeAdapter(ByteSize).validate_python(text))
    except (ValidationError, OverflowError):
        size = 0
    # The parser stops at what it does not know, and would read 1,5G as one byte.
    if size <= 0 or not str(text).replace(".", "").replace(" ", "").isalnum():
        raise InputError(f"{text!r} is not a size; write one like 800M, 1.5G or 2GiB")
    return size


def format_size(size: float) -> str:
    """Rounded up, in a form that `parse_size` reads."""
    return f"{math.ceil(size / 1e6)}M" if size < 1e10 else f"{math.ceil(size / 1e9)}G"
