"""Imports run one way."""

import ast
import graphlib
import importlib.util
import subprocess
import sys
from collections import defaultdict

from tests.support.processes import ROOT

FOLDERS = {
    "rollout": ROOT,
    "rollout_envs": ROOT / "envs",
    "rollout_transports": ROOT / "transports",
}


def imports():
    """Each of our modules, with a module of ours that it imports."""
    for package, folder in FOLDERS.items():
        for path in (folder / package).rglob("*.py"):
            parts = path.relative_to(folder).with_suffix("").parts
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom):
                    name = "." * node.level + (node.module or "")
                    imported = importlib.util.resolve_name(name, ".".join(parts[:-1])).split(".")
                    if imported[0] in FOLDERS:
                        yield parts, tuple(imported)


def test_packages_import_only_down_the_list():
    order = list(FOLDERS)
    assert [pair for pair in imports() if order.index(pair[0][0]) > order.index(pair[1][0])] == []


def test_the_parts_of_a_package_form_no_cycle():
    graph = defaultdict(set)
    for module, imported in imports():
        if module[:2] != imported[:2]:
            graph[module[:2]].add(imported[:2])
    assert list(graphlib.TopologicalSorter(graph).static_order())


def test_importing_rollout_loads_nothing_slow():
    slow = "{'aiohttp', 'click', 'jinja2', 'openenv', 'ray', 'rich', 'torch'}"
    program = f"import sys, rollout; print(sorted({slow} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
