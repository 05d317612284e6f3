import pytest

from logitproof.errors import InputError
from logitproof.formats.sizes import format_size, parse_size


@pytest.mark.parametrize(("text", "size"), [("2G", 2e9), ("1.5 gb", 1.5e9), ("800M", 8e8), ("2GiB", 2**31), (70, 70)])
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size <= parse_size(format_size(size))


@pytest.mark.parametrize("text", ["", "lots", "1,5G", "-1G", "0", "2X", "1.2.3G", "2G4", "1 500M", "inf"])
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match="not a size"):
        parse_size(text)
