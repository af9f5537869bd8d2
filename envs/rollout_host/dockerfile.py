"""Finds the app that a folder's Dockerfile would start. Nothing in the file is run."""

import ast
import json
import posixpath
import re
import shlex
from contextlib import suppress
from itertools import pairwise
from pathlib import Path, PurePosixPath
from string import Template
from typing import NamedTuple

_SERVERS = ("uvicorn", "gunicorn", "hypercorn", "daphne", "granian", "waitress-serve")
_APP = re.compile(r"(?!unix:|python:|file:)([^\W\d][\w./]*):([^\W\d][\w.]*(?:\(.*\))?)")
_COMMAND = re.compile(r"""(?:".*?"|'.*?'|[^;&|\n])+""")
_SCRIPT = re.compile(r"[^=]*\.py")
_FLASK_NAMES = ("app", "application", "create_app", "make_app")


class App(NamedTuple):
    """Where an env's app is."""

    module: str
    names: tuple[str, ...]
    """The app is the first of these that the module has. One may be a call, as `make(3)` is."""
    root: Path
    """The folder that the module is imported from."""
    directory: Path
    """The working directory."""


def app_in_dockerfile(folder: Path) -> App | None:
    """Return the app that a folder's Dockerfile starts, or `None` if that cannot be told."""
    for file in sorted(folder.glob("[Dd]ockerfile")) + sorted(folder.glob("server/[Dd]ockerfile")):
        # If the Dockerfile cannot be understood, the folder's usual apps are tried instead.
        with suppress(OSError, ValueError, SyntaxError, RecursionError):
            if app := _Dockerfile(folder, _read_script(file)).app:
                return app
    return None


class _Dockerfile:
    """Follows a Dockerfile's directories, variables and copies to find the `app` it starts."""

    def __init__(self, folder: Path, text: str) -> None:
        self._folder, self._directory = folder, "/"
        self._variables: dict[str, str] = {}
        self._copies: list[tuple[str, str]] = []
        self._start: dict[str, list[str]] = {}
        for word, rest in re.findall(r"^[ \t]*(\w+)[ \t]+(.*\S)", text, re.MULTILINE):
            with suppress(ValueError):
                self._apply(word.upper(), rest)
        self.app = self._app_of([*self._start.get("ENTRYPOINT", ()), *self._start.get("CMD", ())])

    def _apply(self, word: str, rest: str) -> None:
        if word == "FROM":
            self._directory, self._start = "/", {}
        elif word == "WORKDIR":
            self._directory = self._absolute(self._expanded(rest).strip("\"'"))
        elif word in ("ENV", "ARG"):
            given = shlex.split(self._expanded(rest))
            self._assign_variables(given if "=" in given[0] else ["=".join(given)])
        elif word in ("COPY", "ADD") and "--from" not in rest:
            *sources, target = (each for each in _words(self._expanded(rest)) if each[:2] != "--")
            self._copies += [(source, self._absolute(target)) for source in sources]
        elif word in ("CMD", "ENTRYPOINT"):
            self._start[word] = _words(rest) if rest[0] == "[" else ["sh", "-c", rest]

    def _app_of(self, words: list[str]) -> App | None:
        """Return a command's app, skipping leading words such as `exec` or `uv run`."""
        self._assign_variables(words)
        for at, word in enumerate(words, 1):
            program, rest = posixpath.basename(word), words[at:]
            if word == "cd" and rest:
                self._directory = self._absolute(rest[0])
            elif re.fullmatch(r"-\w*c", word) and rest and words[at - 2].endswith("sh"):
                return self._app_of_shell(rest[0])
            elif program.endswith(".sh") and (script := self._source_of(word)):
                return self._app_of_shell(_read_script(script))
            elif program in _SERVERS:
                self._directory = self._absolute(_option(rest, "--chdir") or ".")
                given = next(filter(_APP.fullmatch, rest), "")
                return self._locate(given, _option(rest, "--app-dir", "--pythonpath") or ".")
            elif program == "flask" and "run" in rest:
                given = _option(rest, "--app", "-A") or self._variables.get("FLASK_APP", "")
                return self._locate(given) if given else self._locate("wsgi") or self._locate("app")
            elif program == "fastapi" and (file := next(filter(_SCRIPT.fullmatch, rest), None)):
                return self._locate(file)
            elif word == "-m" and rest and rest[0] not in (*_SERVERS, "flask", "fastapi"):
                return self._app_of_script(rest[0], ".", rest[1:])
            elif _SCRIPT.fullmatch(word):
                return self._app_of_script(program, posixpath.dirname(word), rest)
        return None

    def _app_of_shell(self, text: str) -> App | None:
        """Return a shell script's app, or `None` if it starts several."""
        apps = set()
        for command in _COMMAND.findall(self._expanded(text)):
            with suppress(ValueError):  # a quotation that spans lines
                apps.add(self._app_of(shlex.split(command)))
        return next(filter(None, apps)) if len(apps - {None}) == 1 else None

    def _app_of_script(self, module: str, within: str, arguments: list[str]) -> App | None:
        """Return the app that a Python script serves, unless it is given options of its own."""
        module = module.removesuffix(".py")
        script = self._locate(f"{module}.__main__", within) or self._locate(module, within)
        if not script or re.sub(r"--(host|port)[= ]\S+", "", " ".join(arguments)).strip():
            return None
        file = script.root.joinpath(*script.module.split(".")).with_suffix(".py")
        match _served_app(ast.parse(file.read_bytes())):
            case ast.Constant(value=str(given)):
                return self._locate(given, within)
            case ast.expr() as served:
                return App(script.module, (ast.unparse(served),), script.root, script.directory)
        return None

    def _locate(self, given: str, within: str = ".") -> App | None:
        """Return the app that `MODULE:NAME` or `FILE.py:NAME` names, if it is in the folder."""
        module, _, name = given.partition(":")
        parts = re.split(r"[./]+", module.removesuffix(".py").strip("./"))
        for ending in ".py", "/__init__.py":
            path = self._absolute(posixpath.join(within, *parts) + ending)
            if file := self._source_of(path):
                below = file.relative_to(self._folder).with_suffix("").parts
                below = below[: -1 if below[-1] == "__init__" else None]
                depth = len(PurePosixPath(posixpath.relpath(path, self._directory)).parts)
                directory = file.parents[min(depth, len(file.relative_to(self._folder).parts)) - 1]
                root = self._folder.joinpath(*below[: -len(parts)])
                names = (name,) if name else _FLASK_NAMES
                return App(".".join(below[-len(parts) :]), names, root, directory)
        return None

    def _source_of(self, path: str) -> Path | None:
        """Return the file in the folder that ends up at `path` in the image."""
        wanted, guesses = PurePosixPath(self._absolute(path)), []
        for source, target in reversed(self._copies):
            if wanted.is_relative_to(target):
                guesses.append(posixpath.join(source, wanted.relative_to(target)))
        # The image may be built from a folder above this one, or copy from an earlier stage.
        guesses += ["/".join(wanted.parts[start:]) for start in range(1, len(wanted.parts))]
        files = (Path(posixpath.normpath(self._folder / each)) for each in guesses)
        return next((f for f in files if f.is_relative_to(self._folder) and f.is_file()), None)

    def _absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self._directory, path))

    def _assign_variables(self, words: list[str]) -> None:
        self._variables |= dict(each.split("=", 1) for each in words if "=" in each)

    def _expanded(self, text: str) -> str:
        text = re.sub(r"\$\{(\w+):?-([^}]*)\}", lambda m: self._variables.get(m[1], m[2]), text)
        return Template(text).safe_substitute(self._variables)


def _served_app(script: ast.Module) -> ast.expr | None:
    """Return the app in a call such as `uvicorn.run(app)`, `serve(app)` or Flask's `app.run()`."""
    nodes = list(ast.walk(script))
    # An import skips assignments inside `main`, so such a name is replaced by its expression.
    inner = (each for each in nodes if isinstance(each, ast.Assign) and each not in script.body)
    values = {ast.unparse(each.targets[0]): each.value for each in inner}
    for call in (each for each in nodes if isinstance(each, ast.Call)):
        called = ast.unparse(call.func)
        given = [*call.args, *(each.value for each in call.keywords if each.arg == "app")]
        if given and re.fullmatch(r"uvicorn\.(run|Config)|(waitress\.)?serve", called):
            return values.get(ast.unparse(given[0]), given[0])
        if isinstance(call.func, ast.Attribute) and re.fullmatch(r"\w*app.*\.run", called):
            return values.get(ast.unparse(call.func.value), call.func.value)
    return None


def _read_script(file: Path) -> str:
    """Return a file's text without comments, and with continued lines joined."""
    text = file.read_text(encoding="utf-8-sig", errors="replace")
    return re.sub(r"\\[ \t]*\n+", "", re.sub(r"(?m)^[ \t]*(#.*)?\n", "", text))


def _words(given: str) -> list[str]:
    return list(map(str, json.loads(given))) if given[0] == "[" else shlex.split(given)


def _option(words: list[str], *names: str) -> str | None:
    split = [part for word in words for part in word.split("=", word.startswith("-"))]
    return next((value for name, value in pairwise(split) if name in names), None)
