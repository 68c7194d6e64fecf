"""What import-linter cannot see."""

import ast
import re
from pathlib import Path

import gradsight

SOURCE = Path(gradsight.__file__).parent
FRAMEWORK = re.compile(r"(py)?torch|tensorflow|(tf_)?keras|jax|tf\.compat\.v1", re.IGNORECASE)


def test_no_framework_is_named_in_code_outside_the_adapters():
    named = [
        (path.name, node.value)
        for path in SOURCE.rglob("*.py")
        if "_adapters" not in path.parts
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and FRAMEWORK.fullmatch(str(node.value))
    ]
    assert named == []
