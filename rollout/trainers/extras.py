"""The error for a bridge whose library is not installed."""

from importlib.util import find_spec


def require(module: str, *, extra: str) -> None:
    if find_spec(module) is None:
        raise ModuleNotFoundError(
            f"rollout.trainers.{extra} needs {module}; "
            f"in a clone of rollout, run pip install '.[{extra}]'",
            name=module,
        )
