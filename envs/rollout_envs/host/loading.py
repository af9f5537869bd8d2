"""Imports what a spec names: `MODULE:NAME`, `FILE.py:NAME` or a folder."""

import importlib
import operator
import os
import re
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from rollout_transports.errors import UsageError

from .settings import IMPORTING

_APP_LINE = re.compile(r"""^app:\s*["']?([\w.]+:[\w.]+)""", re.MULTILINE)
_USUAL_APPS = ("server.app:app", "app:app", "server:app", "main:app", "app.main:app")
_FORMS = "use a folder such as ./my_env, local:MODULE:NAME or local:FILE.py:NAME"


def split_spec(spec: str) -> tuple[str, str | None]:
    """The module, file or folder, and the name in it if one is given."""
    where, _, name = spec.rpartition(":")
    return (where, name) if where and re.fullmatch(r"[^\W\d][\w.]*", name) else (spec, None)


def require_present(spec: str, shown: str) -> None:
    where, name = split_spec(spec)
    path = Path(where).expanduser()
    if name is None and not path.is_dir():
        raise UsageError(f"there is no folder {shown} to host; {_FORMS}")
    if where.endswith(".py") and not path.is_file():
        raise UsageError(f"there is no file for {shown}; check the path")


def load(spec: str) -> Any:
    """An env in a folder runs from there, as its own server would."""
    require_present(spec, spec)
    where, name = split_spec(spec)
    path = Path(where).expanduser().resolve()
    os.environ[IMPORTING] = "1"
    try:
        with redirect_stdout(sys.stderr):
            if name is None:
                return _from_folder(path, *app_in(path, spec))
            if not where.endswith(".py"):
                return operator.attrgetter(name)(importlib.import_module(where))
            return _from_folder(path.parent, path.stem, name, enter=False)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {spec}: {_explain(error, where)}") from None
    finally:
        del os.environ[IMPORTING]


def app_in(folder: Path, spec: str) -> tuple[str, str]:
    """The module and the name of a folder's app."""
    manifest = folder / "openenv.yaml"
    text = manifest.read_text(encoding="utf-8-sig", errors="replace") if manifest.is_file() else ""
    declared = _APP_LINE.findall(text)[:1]
    for app in declared or _USUAL_APPS:
        module, _, name = app.partition(":")
        # It may be named from above the folder, as in envs.my_env.server.app.
        for each in _endings(module) if declared else [module]:
            file = folder.joinpath(*each.split("."))
            if file.with_suffix(".py").is_file() or (file / "__init__.py").is_file():
                return each, name
    if declared:  # perhaps a package that is installed
        module, _, name = declared[0].partition(":")
        return module, name
    raise UsageError(
        f"{spec} has no app in an openenv.yaml, and no server/app.py; name the env's class or app, "
        "as in local:FILE.py:NAME"
    )


def _endings(module: str) -> Iterator[str]:
    while module:
        yield module
        module = module.partition(".")[2]


def _from_folder(folder: Path, module: str, name: str, *, enter: bool = True) -> Any:
    if enter:
        sys.path[:] = map(os.path.abspath, sys.path)
        os.chdir(folder)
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
        loaded = importlib.import_module(f"{_as_package(folder)}.{module}")
    is_here = (folder / top).is_dir() or (folder / f"{top}.py").is_file()
    if is_here and not Path(getattr(loaded, "__file__", None) or "/").is_relative_to(folder):
        raise UsageError(f"another module is called {top} too; rename the env's")
    return operator.attrgetter(name)(loaded)


def _as_package(folder: Path) -> str:
    """For a server that reaches its models with `..`. The `__init__.py` is its client's."""
    name = re.sub(r"\W", "_", folder.name)
    if name in sys.modules or name in sys.stdlib_module_names:
        name = f"hosted_{name}"
    _add_package(name, folder)
    return name


def _add_package(name: str, folder: Path) -> None:
    package = sys.modules.setdefault(name, types.ModuleType(name))
    vars(package).setdefault("__path__", [str(folder)])


def _explain(error: BaseException, where: str) -> str:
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
