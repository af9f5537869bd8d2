"""Small envs that ship with rollout, as `builtin:NAME` and for `rollout serve`."""

from rollout_transports.errors import UsageError

from .base import BuiltinEnv
from .cue import Cue
from .doors import Doors
from .guess import Guess
from .wait import Wait

ENVS: dict[str, type[BuiltinEnv]] = {"guess": Guess, "wait": Wait, "cue": Cue, "doors": Doors}


def find_env(name: str) -> type[BuiltinEnv]:
    """Return the builtin env of this name, or raise `UsageError` with the names that exist."""
    name = name.removeprefix("builtin:")
    if name not in ENVS:
        raise UsageError(f"no builtin env is named {name!r}; use one of: {', '.join(ENVS)}")
    return ENVS[name]
