"""Bridges to training libraries. Import one: `trl`, `verl`, `tinker`, `gym` or `sb3`."""

from importlib.util import find_spec


def require_library(module: str, *, extra: str) -> None:
    """Raise `ModuleNotFoundError`, naming the extra to install, if a library is missing."""
    if find_spec(module) is None:
        raise ModuleNotFoundError(
            f"rollout.trainers.{extra} needs {module}; "
            f"in a clone of rollout, run pip install '.[{extra}]'",
            name=module,
        )
