"""Imports run one way."""

import ast
import graphlib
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
    assert files
    assert not {name for path in files for name in imported(path) if name != part and HEIGHT[name] >= HEIGHT[part]}


def test_no_modules_import_each_other():
    """Also by way of others, and inside functions. A package's `__init__` only gathers names, and is left out."""
    paths = {
        ".".join(("fas", *path.relative_to(PACKAGE).with_suffix("").parts)): path for path in PACKAGE.rglob("*.py")
    }
    graph = {}
    for name, path in paths.items():
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        named = {node.module for node in nodes} | {f"{node.module}.{a.name}" for node in nodes for a in node.names}
        graph[name] = named & set(paths)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)
