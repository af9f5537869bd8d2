"""Imports what a spec names: `MODULE:NAME`, `FILE.py:NAME` or a folder."""

import ast
import base64
import importlib
import io
import operator
import os
import pickle
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from rollout_transports.errors import UsageError

from .dockerfile import App, app_in_dockerfile
from .settings import IMPORTING

_APP_LINE = re.compile(r"""^app:\s*["']?([\w.]+:[\w.]+)""", re.MULTILINE)
_USUAL_APPS = ("server.app:app", "app:app", "server:app", "main:app", "app.main:app")
_VALID_FORMS = "use a folder such as ./my_env, local:MODULE:NAME, local:FILE.py:NAME or gym:ID"


def split_spec(spec: str) -> tuple[str, str | None]:
    """Return a spec's module, file or folder, and the name after the colon if there is one."""
    where, _, name = spec.rpartition(":")
    return (where, name) if where and re.fullmatch(r"[^\W\d][\w.]*", name) else (spec, None)


def require_present(spec: str, shown: str) -> None:
    """Raise `UsageError` if a spec's folder or file is missing. The message calls it `shown`."""
    where, name = split_spec(spec)
    path = Path(where).expanduser()
    if name is None and not path.is_dir():
        raise UsageError(f"there is no folder {shown} to host; {_VALID_FORMS}")
    if where.endswith(".py") and not path.is_file():
        raise UsageError(f"there is no file for {shown}; check the path")


def load(spec: str) -> Any:
    """Import and return the object that a spec names, or raise `UsageError` with the cause.

    A folder becomes the working directory, as it would be for the env's own server.
    """
    require_present(spec, spec)
    where, name = split_spec(spec)
    path = Path(where).expanduser().resolve()
    os.environ[IMPORTING] = "1"
    try:
        with redirect_stdout(sys.stderr):
            if name is None:
                app = app_in(path, spec)
                sys.path[:] = map(os.path.abspath, sys.path)
                os.chdir(app.directory)
                sys.path.insert(0, str(app.directory))
                return _attribute(_import_from(app.root, app.module), app.names)
            if not where.endswith(".py"):
                return _attribute(importlib.import_module(where), [name])
            return _attribute(_import_from(path.parent, path.stem), [name])
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {spec}: {_explain_import_error(error, where)}") from None
    finally:
        del os.environ[IMPORTING]


class _RegistrationReader(pickle.Unpickler):
    def persistent_load(self, spec: Any) -> Any:
        return load(spec)


def registered_env(entry_point: Any, registration: str) -> Callable[[], Any]:
    """Return a function that makes a Gymnasium env, with its registered wrappers."""
    import gymnasium

    spec = _RegistrationReader(io.BytesIO(base64.b64decode(registration))).load()
    spec.entry_point = entry_point
    return partial(gymnasium.make, spec)


def app_in(folder: Path, spec: str) -> App:
    """Find a folder's app from its manifest, or else its Dockerfile, or else a usual name."""
    manifest = folder / "openenv.yaml"
    text = manifest.read_text(encoding="utf-8-sig", errors="replace") if manifest.is_file() else ""
    declared = _APP_LINE.findall(text)[:1]
    if not declared and (started := app_in_dockerfile(folder)):
        return started
    for app in declared or _USUAL_APPS:
        module, _, name = app.partition(":")
        # The module may be named from above the folder, as in envs.my_env.server.app.
        for each in _dotted_suffixes(module) if declared else [module]:
            file = folder.joinpath(*each.split("."))
            if file.with_suffix(".py").is_file() or (file / "__init__.py").is_file():
                return App(each, (name,), folder, folder)
    if declared:  # perhaps a package that is installed
        module, _, name = declared[0].partition(":")
        return App(module, (name,), folder, folder)
    raise UsageError(
        f"{spec} has no app in an openenv.yaml or a Dockerfile, and no server/app.py; name the "
        "env's class or app, as in local:FILE.py:NAME"
    )


def _dotted_suffixes(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.partition(".")[2]


def _attribute(module: types.ModuleType, names: Sequence[str]) -> Any:
    """Return the first of these that the module has. A call, such as `make(3)`, gives a partial."""
    name = next((each for each in names if hasattr(module, each)), names[0])
    if not isinstance(call := ast.parse(name, mode="eval").body, ast.Call):
        return operator.attrgetter(name)(module)
    try:
        arguments = [ast.literal_eval(each) for each in call.args]
        named = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    except ValueError:
        raise UsageError(
            f"the app is made by {name}, whose arguments only its script knows; put that call in "
            "a function, and name it as in local:FILE.py:NAME"
        ) from None
    return partial(operator.attrgetter(ast.unparse(call.func))(module), *arguments, **named)


def _import_from(folder: Path, module: str) -> types.ModuleType:
    """Import a module from a folder, as part of a package if it uses relative imports."""
    sys.path.insert(0, str(folder))
    sys.path.extend(map(str, folder.parents[:2]))  # for `my_env.models` and `envs.my_env.models`
    before, top = set(sys.modules), module.partition(".")[0]
    if "." in module and (folder / top).is_dir() and not (folder / top / "__init__.py").exists():
        _add_package(top, folder / top)  # or any package of that name on the path would win
    try:
        loaded = importlib.import_module(module)
    except ImportError as error:
        if "relative import" not in str(error):
            raise
        for each in set(sys.modules) - before:
            if str(getattr(sys.modules[each], "__file__", "")).startswith(f"{folder}{os.sep}"):
                del sys.modules[each]
        loaded = importlib.import_module(f"{_register_as_package(folder)}.{module}")
    is_here = (folder / top).is_dir() or (folder / f"{top}.py").is_file()
    if is_here and not Path(getattr(loaded, "__file__", None) or "/").is_relative_to(folder):
        raise UsageError(f"another module is called {top} too; rename the env's")
    return loaded


def _register_as_package(folder: Path) -> str:
    """Make a folder a package, without running its `__init__.py`, which is for its client."""
    name = re.sub(r"\W", "_", folder.name)
    if name in sys.modules or name in sys.stdlib_module_names:
        name = f"hosted_{name}"
    _add_package(name, folder)
    return name


def _add_package(name: str, folder: Path) -> None:
    package = sys.modules.setdefault(name, types.ModuleType(name))
    vars(package).setdefault("__path__", [str(folder)])


def _explain_import_error(error: BaseException, where: str) -> str:
    if type(error).__name__ == "DependencyNotInstalled":  # Gymnasium's, which says what to install
        return str(error)
    # An env often tries one import and then another, and the first holds the real cause.
    chain = [error]
    while isinstance(earlier := chain[-1].__cause__ or chain[-1].__context__, ImportError):
        chain.append(earlier)
    missing = [e.name for e in chain if isinstance(e, ModuleNotFoundError) and e.name]
    if missing and f"{where}.".startswith(f"{missing[0]}."):
        return f"there is no module {where}; run from its folder, or give local:FILE.py:NAME"
    if missing and isinstance(error, ImportError):
        packages = " or ".join(dict.fromkeys(each.partition(".")[0] for each in missing))
        own = f" (`pip install {where}` does that)" if Path("pyproject.toml").is_file() else ""
        own = own if os.path.isabs(where) or where.startswith(".") else ""
        return f"it needs the package {packages}; install that for {sys.executable}{own}"
    places = [
        each
        for each in traceback.extract_tb(error.__traceback__)
        if each.filename != __file__ and "importlib" not in each.filename
    ]
    shown = "".join(traceback.format_list(places[-4:]))
    return f"{type(error).__name__}: {error}\n{shown}".rstrip()
