"""`Local`: an env's code on this machine, which the pool runs on rollout's host."""

import json
import os
import re
import secrets
import sys
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import SecretStr

from rollout_host.loading import split_spec
from rollout_host.settings import (
    HASH_SEED,
    IMPORTING,
    PROOF_VARIABLE,
    REGISTRATION_VARIABLE,
    TOKEN_VARIABLE,
    HostSettings,
    hash_seed,
    require_fork,
)
from rollout_transports.errors import UsageError
from rollout_transports.launchers import Command
from rollout_transports.packs import PROOF

from ..options import require_counts
from .gym_ids import GYM, find_registered

# local:8000 is a host and a port.
_SPEC = re.compile(r"(local|gym):(?!\d+(/|$))|\.\.?($|/)|~?/|[\w/-]+\.py:[^\W\d]")
_KEEP_SESSIONS_FOR = 24 * 3600  # long, since the host ends with its pool and cannot leak sessions

Paths: TypeAlias = str | PathLike[str] | Iterable[str | PathLike[str]]


class Local:
    """An unmodified env, which the pool hosts with a process and private files for each episode.

    Args:
        spec: A folder, `"MODULE:NAME"`, `"FILE.py:NAME"` or `"gym:ID"`, or else the object itself:
            an env's class, a function that makes one, or a server's app. The host imports it
            anew, so it must be at the top level of a module or a script.
        env: Variables for the env. It inherits this process's too, but not its secrets.
        max_sessions: The most sessions to run at once.
        import_each: Import it in each process, for an import that opens a socket or starts a
            thread or a subprocess.
        shared: Files and folders that all episodes write for real, such as a log or a cache. They
            must exist. A relative path is looked for here, and then in the env's folder.
        max_disk: The megabytes that one episode may write.
        reuse: Let a process play one episode after another, with the memory and the files that
            the earlier ones left.
        pack: Play all sessions in one process for each core, for an env with quick steps that
            keeps its state in its own object. Each episode gets a new one, unless `reuse` is set.
            By default only a vector env of `gym:ID` does.

    Raises:
        UsageError: An argument is bad, or the system has no `fork`.
    """

    def __init__(
        self,
        spec: str | PathLike[str] | Any,
        *,
        env: Mapping[str, str | SecretStr] | None = None,
        max_sessions: int | None = None,
        import_each: bool = False,
        shared: Paths = (),
        max_disk: int | None = None,
        reuse: bool = False,
        pack: bool | None = None,
    ) -> None:
        require_fork()
        require_counts(max_sessions=max_sessions, max_disk=max_disk)
        self.pack, registration = pack, None
        if isinstance(spec, str) and (name := spec.strip()).startswith(GYM):
            self.url, (spec, registration) = name, find_registered(name, _import_spec)
        elif isinstance(spec, str | PathLike):
            spec = os.fspath(spec).strip().removeprefix("local:")
            self.url, spec = _label(spec), resolve_spec(spec, Path())
        else:
            spec = _import_spec(spec)
            self.url = _label(os.path.basename(spec))
        self._env = env or {}
        self.settings = HostSettings(
            spec=spec,
            registration=registration,
            max_sessions=max_sessions,
            import_each=bool(import_each),
            grace=_KEEP_SESSIONS_FOR,
            shared=shared_paths(shared, spec, Path()),
            max_disk=max_disk,
            reuse=bool(reuse),
        )
        HostLauncher(self, self.settings)  # which checks the variables

    def __repr__(self) -> str:
        return f"<Local {self.url}>"


def names_a_local_env(given: object) -> bool:
    """Return whether `given` is a path, `local:SPEC` or `gym:ID`, and not a server's address."""
    return isinstance(given, PathLike) or bool(
        isinstance(given, str) and _SPEC.match(given.strip())
    )


def resolve_spec(spec: str, folder: Path) -> str:
    """Return `spec` with its path made absolute from `folder`, to outlast a change of directory."""
    where, name = split_spec(spec)
    if not where:
        raise UsageError("name the env, as in ./my_env or local:MODULE:NAME")
    if name is not None and not where.endswith(".py"):
        return spec
    return ":".join(filter(None, [os.path.abspath(folder / os.path.expanduser(where)), name]))


def shared_paths(given: Paths, spec: str, folder: Path) -> tuple[str, ...]:
    """Resolve each path from `folder`, or else from the env's folder. Raise if one is missing."""
    where, name = split_spec(spec)
    places = [folder]
    if name is None or where.endswith(".py"):
        places.append(Path(where).parent if name else Path(where))
    found = []
    for path in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if not isinstance(path, str | PathLike) or not os.fspath(path):
            raise UsageError(f"a shared path is {path!r}; give the path of a file or a folder")
        tried = dict.fromkeys(os.path.abspath(each / os.path.expanduser(path)) for each in places)
        if not (existing := next(filter(os.path.exists, tried), None)):
            raise UsageError(
                f"cannot share {path}, since there is no {' and no '.join(tried)}; create the "
                "file or folder first, or correct the path"
            )
        found.append(os.path.realpath(existing))
    return tuple(dict.fromkeys(found))


def local_in(folder: Path, given: str | PathLike[str], shared: Paths = (), **options: Any) -> Local:
    """Make a `Local` whose relative paths start from `folder`, as those of a sweep file do."""
    local = Local(given, **options)
    spec = local.settings.spec
    if local.settings.registration is None:
        spec = resolve_spec(os.fspath(given).strip().removeprefix("local:"), folder)
    local.settings = replace(local.settings, spec=spec, shared=shared_paths(shared, spec, folder))
    return local


class HostLauncher(Command):
    """The command that starts rollout's host for a `Local` env."""

    advice = "check that importing it starts no server"
    echoes = True

    def __init__(self, local: Local, settings: HostSettings) -> None:
        if IMPORTING in os.environ:
            raise UsageError(
                "importing the env starts a pool of its own; put the script's work under "
                'if __name__ == "__main__":'
            )
        token = secrets.token_urlsafe(24)  # other users of this machine can reach its loopback
        # The pool keeps to max_sessions by itself, so the host need only bound its memory.
        given = asdict(replace(settings, max_sessions=None))
        given["path"] = [*map(os.path.abspath, sys.path), os.getcwd()]
        # Every user can read a command line, and a registration may hold a key.
        private = {TOKEN_VARIABLE: token, PROOF_VARIABLE: PROOF}
        private[REGISTRATION_VARIABLE] = given.pop("registration") or ""
        super().__init__(
            [sys.executable, "-P", "-m", "rollout_host", json.dumps(given)],
            env={HASH_SEED: hash_seed(), **local._env, **private},
            token=token,
        )
        self.url, self.endpoint = local.url, self.endpoint.derive(label=local.url)
        self._given = set(local._env)

    @property
    def variables(self) -> dict[str, str]:
        return {name: value for name, value in super().variables.items() if name in self._given}


def _label(spec: str) -> str:
    if split_spec(spec)[1] is not None:
        return f"local:{spec}"
    path = os.path.normpath(spec)
    return path if _SPEC.match(path) else f"./{path}"


def _import_spec(thing: object) -> str:
    """Return the `MODULE:NAME` or `FILE.py:NAME` by which another process can import an object."""
    own = [sys.modules.get(str(getattr(thing, "__module__", None)))]
    for module in [*own, *reversed(list(sys.modules.values()))]:
        names = getattr(module, "__dict__", {})
        if name := next((name for name in list(names) if names[name] is thing), None):
            where = names.get("__name__")
            if where in ("__main__", "__mp_main__"):
                where = getattr(names.get("__spec__"), "name", None) or names.get("__file__")
            if where:
                return f"{os.path.abspath(where) if where.endswith('.py') else where}:{name}"
    raise UsageError(
        "the host cannot import this env, since it is not at the top level of a module or a "
        "script; move it to a file, and give it as Local('FILE.py:NAME')"
    )
