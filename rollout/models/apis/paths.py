"""The APIs that an agent may call, by their paths under `/v1`."""

from collections.abc import Callable

from .call import Api

APIS: dict[str, Callable[[], Api]] = {}
