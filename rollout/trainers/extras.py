"""The error for a bridge whose library is not installed."""

from importlib.util import find_spec


def require(module: str, *, extra: str) -> None:
    if find_spec(module) is None:
        raise ModuleNotFoundError(
            f"rollout.trainers.{extra} needs {module}; pip install 'openenv-rollout[{extra}]'",
            name=module,
        )
