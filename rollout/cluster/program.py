"""Lets an actor import what this process can: the user's policy, adapter and their helpers."""

import importlib.abc
import importlib.util
import os
import site
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Self

_NOT_SENT = ("rollout", "rollout_envs", "rollout_host", "rollout_transports", "__main__")


@dataclass(frozen=True)
class _Module:
    file: str
    source: bytes
    is_package: bool


@dataclass(frozen=True)
class Program(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The driver's working folder, import path, and source of modules that are not installed.

    In an actor it is an import hook, which loads those sources from memory if the node lacks the
    files.
    """

    directory: str
    path: list[str]
    modules: dict[str, _Module]

    @classmethod
    def capture(cls) -> Self:
        """Capture this process's program."""
        folders = [sysconfig.get_path("stdlib"), site.getusersitepackages()]
        installed = tuple(os.path.join(each, "") for each in folders + site.getsitepackages())
        modules: dict[str, _Module] = {}
        for name, module in list(sys.modules.items()):
            names = vars(module) if isinstance(module, ModuleType) else {}
            file = str(names.get("__file__"))
            is_excluded = name.partition(".")[0] in _NOT_SENT
            if file.endswith(".py") and not (is_excluded or file.startswith(installed)):
                with suppress(OSError):
                    modules[name] = _Module(file, Path(file).read_bytes(), "__path__" in names)
        for name in list(modules):
            while name := name.rpartition(".")[0]:  # folders without an __init__.py
                modules.setdefault(name, _Module(name, b"", True))
        return cls(os.getcwd(), [os.path.abspath(each) for each in sys.path], modules)

    def install(self) -> None:
        """Make this process import as the captured one does."""
        with suppress(OSError):
            os.chdir(self.directory)
        sys.path += [each for each in self.path if each not in sys.path]
        sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, Program)]
        sys.meta_path.append(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if module := self.modules.get(name):
            return importlib.util.spec_from_loader(name, self, is_package=module.is_package)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sent = self.modules[module.__name__]
        module.__file__ = sent.file
        exec(compile(sent.source, sent.file, "exec"), vars(module))
