"""Imports run one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "fas"
LAYERS = [
    {"errors"},
    {"files", "labels", "memory", "progress", "threads"},
    {"columns", "settings"},
    {"tables"},
    {"ops"},
    {"backbones"},
    {"nn"},
    {"models"},
    {"methods", "media"},
    {"faces"},
    {"data"},
    {"evaluation"},
    {"runs"},
    {"training"},
    {"protocols"},
    {"report"},
    {"cli"},
]
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = ((prefix + alias.name).split(".") for alias in node.names)
            yield from (name[1] for name in names if name[0] == "fas" and len(name) > 1)


@pytest.mark.parametrize("part", sorted(HEIGHT))
def test_a_part_imports_only_from_below(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert not {name for path in files for name in imported(path) if name != part and HEIGHT[name] >= HEIGHT[part]}
