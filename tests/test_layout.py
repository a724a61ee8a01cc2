"""What import-linter cannot see. Its contract is in pyproject.toml."""

import ast
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "python" / "minidnn"


def test_no_part_reaches_another_through_the_packages_front():
    allowed = {"_native", *(path.stem for path in PACKAGE.iterdir())}
    found = []
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "minidnn":
                found += [f"{path}: {alias.name}" for alias in node.names if alias.name not in allowed]
            elif isinstance(node, ast.Import):
                found += [f"{path}: import minidnn" for alias in node.names if alias.name == "minidnn"]
    assert not found
