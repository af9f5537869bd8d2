"""Imports run one way, and each module keeps to the others' public names."""

import ast
import graphlib
import importlib.util
import inspect
import json
import subprocess
import sys
from collections import defaultdict

import rollout
import rollout.adapters
import rollout.testing
from rollout_transports.speedups import apply_mask, json_encoder
from tests.support.processes import ROOT

FOLDERS = {
    "rollout": ROOT,
    "rollout_host": ROOT / "envs",
    "rollout_envs": ROOT / "envs",
    "rollout_transports": ROOT / "transports",
}


LAYERS = [
    {"cli"},
    {"cluster"},
    {"trainers"},
    {"collection"},
    {"reports", "loadtest"},
    {"runs"},
    {"store"},
    {"tasks"},
    {"inspection", "gateway"},
    {"agents"},
    {"models"},
    {"episodes"},
    {"pool", "pages"},
    {"options"},
]
# The modules that may use another library's private names, each under a test of its own.
SHIMS = {
    "rollout_host.entropy",
    "rollout_host.shim",
    "rollout_transports.speedups",
    "rollout.cluster.ray_shim",
    "rollout.trainers.trl.shim",
    "rollout.trainers.verl.shim",
}


def modules():
    for package, folder in FOLDERS.items():
        for path in (folder / package).rglob("*.py"):
            name = ".".join(path.relative_to(folder).with_suffix("").parts)
            yield name, ast.parse(path.read_text(encoding="utf-8"))


def imports():
    """Each of our modules, with a module of ours that it imports, even late or only for types."""
    known = dict(modules())
    for module, tree in known.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(name, module.rpartition(".")[0])
                for each in node.names:
                    options = (f"{base}.{each.name}", base, f"{base}.__init__")
                    if imported := next(filter(known.__contains__, options), None):
                        yield module, imported


def test_packages_import_only_down_the_list():
    def rank(module):
        return list(FOLDERS).index(module.partition(".")[0])

    assert [pair for pair in imports() if rank(pair[0]) > rank(pair[1])] == []


def test_folders_import_only_down_the_list():
    ranks = {f"rollout.{name}": rank for rank, layer in enumerate(LAYERS) for name in layer}
    folders = {f"rollout.{path.parent.name}" for path in ROOT.glob("rollout/*/__init__.py")}
    pairs = {tuple(".".join(each.split(".")[:2]) for each in pair) for pair in imports()}
    assert folders == ranks.keys()
    assert [(a, b) for a, b in pairs if a != b and ranks.get(a, -1) >= ranks.get(b, 99)] == []


def test_modules_form_no_circle():
    graph = defaultdict(set)
    for module, imported in imports():
        graph[module].add(imported)
    assert list(graphlib.TopologicalSorter(graph).static_order())


def test_no_module_uses_the_private_names_of_another():
    def private(name):
        return name.startswith("_") and not name.endswith("__") and name != "_exit"  # os._exit

    found = []
    for module, tree in modules():
        nodes = list(ast.walk(tree))
        own = {
            node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        }
        own |= {node.id for node in nodes if isinstance(node, ast.Name)}
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own |= {each.attr for each in attributes if ast.unparse(each.value) in ("self", "cls")}
        used = {each.attr for each in attributes} - own
        used |= {node.arg for node in nodes if isinstance(node, ast.keyword) and node.arg} - own
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                used |= {*(node.module or "").split("."), *(each.name for each in node.names)}
        if module not in SHIMS:
            found += [f"{module}: {name}" for name in used if private(name)]
    # These three are how an OpenEnv client is meant to be written, so an adapter must call them.
    hooks = ("_parse_result", "_parse_state", "_step_payload")
    assert sorted(found) == [f"rollout_envs.adapters.client: {name}" for name in hooks]


def test_the_private_names_behind_a_step_still_do_their_jobs():
    value = {"text": "naïve\ud83d", "numbers": [10**30, 0.1, True, None], "set": {1}}
    expected = json.dumps(value, separators=(",", ":"), default=sorted)
    assert "".join(json_encoder(sorted)(value, 0)) == expected
    assert apply_mask(b"\x00\x01\x02\x03\x04", b"\x10\x20\x30\x40") == b"\x10\x21\x32\x43\x14"


def test_all_that_is_public_has_a_docstring():
    missing = []
    for module in (rollout, rollout.adapters, rollout.testing):
        for name in module.__all__:
            value = getattr(module, name)
            # A dataclass that has none is given its signature.
            if not value.__doc__ or value.__doc__.startswith(f"{name}("):
                missing.append(name)
            for member, method in vars(value).items() if inspect.isclass(value) else ():
                callable_ = inspect.isroutine(method) or isinstance(method, property)
                if callable_ and member[0] != "_" and not inspect.getdoc(getattr(value, member)):
                    missing.append(f"{name}.{member}")
    assert missing == []


def test_importing_rollout_loads_nothing_slow():
    slow = "{'aiohttp', 'click', 'jinja2', 'openenv', 'ray', 'rich', 'torch'}"
    program = (
        f"import sys; from rollout import Pool, collect; print(sorted({slow} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
