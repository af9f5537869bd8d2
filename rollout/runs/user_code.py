"""Parses the user's own Python files, as opposed to installed libraries. They are never run."""

import ast
import dis
import importlib.util
import os
import sys
import sysconfig
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import Any

import rollout_envs
import rollout_host
import rollout_transports

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_DEFINITIONS = _Function | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign
_SCRIPTS = {".py", ".sh", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".pl", ".go", ".java"}
_LIBRARY_FOLDERS = [
    Path(sysconfig.get_path("stdlib")),
    Path(__file__).parents[1],
    *map(Path, [*rollout_envs.__path__, *rollout_host.__path__, *rollout_transports.__path__]),
]


def is_own(namespace: Mapping[str, Any]) -> bool:
    """Return whether these are the globals of one of the user's modules, or of a notebook."""
    if not isinstance(file := namespace.get("__file__"), str):
        return getattr(namespace.get("__spec__"), "origin", None) is None
    installed = {"site-packages", "dist-packages"}.intersection(Path(file).parts)
    return not (installed or any(map(Path(file).is_relative_to, _LIBRARY_FOLDERS)))


class Source:
    """A parsed Python file, without its comments and its layout."""

    def __init__(self, text: bytes) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(text)
                module = compile(tree, "", "exec", dont_inherit=True)
        except (SyntaxError, ValueError):  # whoever imports it will say what is wrong
            tree, module = ast.parse(repr(text)), compile("", "", "exec")
        body = [each for each in tree.body if not _is_main_guard(each)]
        self.when_run, self.when_imported = tree, ast.Module(body, [])
        self.side_effects = ast.Module([it for it in body if _has_effects(it)], [])
        self.statements = defaultdict[str, list[ast.AST]](list)
        """For each name, the statements that bind it, or call or set one of its attributes."""
        nodes: dict[object, _Function] = {}
        for node in ast.walk(tree):
            if isinstance(node, _Function):
                nodes[node.lineno, node.col_offset] = node
            for name in _changed_names(node) if isinstance(node, ast.stmt) else ():
                self.statements[name].append(node)
        self.functions = {
            bytecode(it.argval): nodes.get((it.positions.lineno, it.positions.col_offset))
            for it in instructions(module)
            if isinstance(it.argval, CodeType) and it.positions
        }
        """Each function's node by its bytecode, so one loaded before an edit is not found."""


_parsed = lru_cache(maxsize=256)(Source)


def source_of(file: Path | None) -> Source:
    with suppress(OSError):
        return _parsed(file.read_bytes() if file else b"")
    return _parsed(b"")


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the code's instructions, including those of the functions that it defines."""
    for each in dis.get_instructions(code):
        yield each
        if isinstance(each.argval, CodeType):
            yield from instructions(each.argval)


def bytecode(code: Any) -> str:
    """Return a text for what a function does, wherever it is. It varies with Python's version."""
    if not isinstance(code, CodeType):
        return ascii(sorted(map(ascii, code)) if isinstance(code, frozenset) else code)
    constants = list(map(bytecode, code.co_consts))
    return ascii([code.co_name, code.co_code, code.co_names, code.co_varnames, constants])


def imported_files(node: ast.AST, folder: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """Yield the user's files that code in `folder` imports. `roots` are searched first."""
    for each in ast.walk(node):
        if isinstance(each, ast.Import):
            for alias in each.names:
                yield from module_files(alias.name, roots, folder)
        elif isinstance(each, ast.ImportFrom):
            within = [folder, *folder.parents][each.level - 1 : each.level]
            for alias in each.names:
                name = ".".join(filter(None, [each.module, alias.name]))
                yield from module_files(name, within if each.level else roots, folder)
            yield from filter(Path.is_file, (it / "__init__.py" for it in within))


def module_files(name: str, roots: Sequence[Path], importer: Path) -> list[Path]:
    """Return the files of a module and of its packages, if they are the user's."""
    parts, on_path = name.split("."), []
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(parts[0]):
            places = spec.submodule_search_locations or [spec.origin or ""] * spec.has_location
            on_path = [Path(each).parent for each in places]
    # An env often puts the folders around it on the path, as it is imported.
    for root in [*roots, *on_path, importer, *importer.parents[:3]]:
        stems = [root.joinpath(*parts[: end + 1]) for end in range(len(parts))]
        files = [Path(f"{stem}{end}") for stem in stems for end in (".py", "/__init__.py")]
        if found := list(filter(Path.is_file, files)):
            return [each for each in found if is_own({"__file__": str(each)})]
        if parts[0] in sys.stdlib_module_names:
            break
    return []


def scripts_in(words: Sequence[str], folder: Path) -> Iterator[Path]:
    """Yield the user's scripts that a command names, with its paths from the absolute `folder`.

    Any other file that it names may be data, or its own output.
    """
    for flag, name in pairwise(words):
        if flag == "-m" and all(map(str.isidentifier, name.split("."))):
            yield from module_files(f"{name}.__main__", [folder], folder)
    # One word may hold a whole command, as it does after `sh -c`.
    for word in dict.fromkeys([*words, *" ".join(words).split()]):
        file = folder / (word.partition("=")[2] if word.startswith("-") else word)
        if os.path.isfile(file) and is_own({"__file__": str(file)}):
            with suppress(OSError), file.open("rb") as opened:
                if file.suffix in _SCRIPTS or opened.read(2) == b"#!":
                    yield file


def _is_main_guard(statement: ast.stmt) -> bool:
    is_a_plain_if = isinstance(statement, ast.If) and not statement.orelse
    return is_a_plain_if and ast.unparse(statement).startswith("if __name__ == '__main__':")


def _has_effects(statement: ast.stmt) -> bool:
    is_a_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return not (is_a_docstring or isinstance(statement, _DEFINITIONS))


def _changed_names(node: ast.AST) -> list[str]:
    """Return the names that a statement binds or changes."""
    match node:
        case ast.ClassDef(name=name) | ast.Name(id=name):
            return [name]
        case ast.ImportFrom(names=aliases):
            return [each.asname or each.name for each in aliases]
        case ast.Assign(targets=parts) | ast.Tuple(elts=parts):
            return [name for each in parts for name in _changed_names(each)]
        case (
            ast.AnnAssign(target=part)
            | ast.AugAssign(target=part)
            | ast.Expr(value=ast.Call(func=ast.Attribute(value=part)))
            | ast.Attribute(value=part)
            | ast.Subscript(value=part)
        ):
            return _changed_names(part)
    return []
