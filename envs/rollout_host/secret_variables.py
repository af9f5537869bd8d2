"""Keeps the user's secret variables from the env, and notices when the env asks for one."""

import ctypes
import inspect
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

from rollout_transports.errors import UsageError

_OUR_PACKAGES = ("rollout", "rollout_envs", "rollout_host", "rollout_transports")

cautions: dict[str, str] = {}
"""A warning for each withheld variable that a library has looked up."""
refusals: list["SecretWithheld"] = []
"""The errors raised so far. They are kept because an env may catch one and carry on."""


class SecretWithheld(UsageError):
    """The env's own code asked for a variable that it was not given."""


def take(name: str) -> str:
    """Remove a variable and return its value, which is also erased from `/proc/self/environ`."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    if address := getenv(os.fsencode(name)):
        ctypes.memset(address, 0, len(ctypes.string_at(address)))
    return os.environ.pop(name, "")


def watch(names: Iterable[str]) -> None:
    """Patch `os.environ` to report each look-up of one of these variables while it is unset."""
    watched, original = set(names), os.environ.__class__

    def look_up(environ: Any, name: str) -> str:
        try:
            return original.__getitem__(environ, name)
        except KeyError:
            if name in watched:
                _report_lookup(name)
            raise

    def assign(environ: Any, name: str, value: str) -> None:
        cautions.pop(f"withheld_secret {name}", None)  # the env has its own, as from a .env file
        original.__setitem__(environ, name, value)

    def iterate(environ: Any) -> Iterator[str]:
        # pydantic-settings copies the whole environment, and looks its fields up in the copy.
        if base := getattr(sys.modules.get("pydantic_settings"), "BaseSettings", None):
            fields = dict(_settings_fields(base))
            for name in watched - set(original.__iter__(environ)):
                if owner := fields.get(name.upper()):
                    cautions[f"withheld_secret {name}"] = (
                        f"{owner} has a field for {_with_advice(name)}"
                    )
        return original.__iter__(environ)

    methods = {"__getitem__": look_up, "__setitem__": assign, "__iter__": iterate}
    os.environ.__class__ = type(original.__name__, (original,), methods)


def _settings_fields(base: Any) -> Iterator[tuple[str, str]]:
    """Yield each variable that a subclass of `BaseSettings` reads, with the class's name."""
    for each in base.__subclasses__():
        yield from _settings_fields(each)
        for name, field in each.model_fields.items():
            alias = field.validation_alias or each.model_config.get("env_prefix", "") + name
            for variable in getattr(alias, "choices", [alias]):
                yield str(variable).upper(), each.__name__


def _with_advice(name: str) -> str:
    return (
        f"{name}, which is withheld because it is named like a secret. Pass it on with --env-var "
        f"{name}, or play without it with --env-var {name}= (env_vars in a sweep file, or "
        "Local(env=...))"
    )


def _report_lookup(name: str) -> None:
    """Raise `SecretWithheld` if the env's own code did the look-up, or else add a caution."""
    stack = traceback.walk_stack(inspect.currentframe())
    callers = [frame for frame, _ in stack if frame.f_code.co_filename != __file__]
    frame = next((e for e in callers if _package(e) not in sys.stdlib_module_names), callers[0])
    # Libraries probe for keys that they may never need, and code with no file may be a model's.
    file, package = frame.f_code.co_filename, _package(frame)
    if os.path.isfile(file) and "-packages/" not in file and package not in _OUR_PACKAGES:
        refusals.append(SecretWithheld(f"the env asks for {_with_advice(name)}"))
        raise refusals[-1]
    cautions[f"withheld_secret {name}"] = f"{package} asked for {_with_advice(name)}"


def _package(frame: Any) -> str:
    return str(frame.f_globals.get("__name__", "some code")).partition(".")[0]
