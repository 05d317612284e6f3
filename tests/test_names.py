import ast
import re
from collections import Counter

from logitproof.locations import PACKAGE


def defined_types(path):
    for node in ast.parse(path.read_text()).body:
        names = [node.name] if isinstance(node, ast.ClassDef) else map(ast.unparse, getattr(node, "targets", ()))
        yield from (name for name in names if re.fullmatch(r"_?[A-Z]\w*[a-z]\w*", name))


def test_no_type_name_is_defined_twice():
    counts = Counter(name for path in PACKAGE.rglob("*.py") for name in defined_types(path))
    assert counts["Step"] == 1
    assert [name for name, count in counts.items() if count > 1] == []
