"""Reads a session's resets, and decides whether each needs a new process."""

import zlib
from typing import Any

from rollout_envs.frames import lasting_arguments
from rollout_transports import hosting

from .status import SIGNATURES, SharedStatus
from .worker import Arguments, Reset, Setup, Worker


class ResetHistory:
    """What a session's process was prepared for, and what it has played since."""

    def __init__(self, worker: Worker, status: SharedStatus) -> None:
        self.is_env_used = False
        """Whether a reset, a step or a tool call has changed the env since it was prepared."""
        self.had_prerequisites = False
        """Whether the current episode depends on resets that came before its own."""
        self._status, self._reuse = status, worker.reuse
        self._prepared_for = None if worker.setup is Setup.BUILD_ENV else worker.reset
        self._played: list[Arguments] = worker.reset.prerequisites if worker.reset else []
        self._next_in_series: tuple[str | None, int] | None = None

    def parse(self, request: bytes, message: dict[str, Any], arguments: Arguments) -> Reset:
        """Parse a reset's frame. Raises `ValueError` if a key that our client adds is invalid."""
        number, series, entropy = map(message.get, (hosting.DEAL, hosting.SERIES, hosting.ENTROPY))
        if not (number is None or (type(number) is int and number >= 0)):
            raise ValueError(f"'{hosting.DEAL}' must be a whole number from 0 up")
        if not (isinstance(series, str | None) and isinstance(entropy, str | None)):
            raise ValueError(f"'{hosting.SERIES}' and '{hosting.ENTROPY}' must be text")
        # Some envs keep a data set from one reset to the next, so a later one may leave it out.
        played = [] if message.get(hosting.ANEW) or self._reuse else self._played
        needed = [each for each in played if lasting_arguments(each).keys() - _names(arguments)]
        names = [_names(each) for each in (*needed, arguments)]
        signature = zlib.crc32(ascii(names).encode()) % SIGNATURES
        return Reset(
            request=request,
            arguments=arguments,
            number=number,
            series=series,
            entropy=entropy,
            prerequisites=played if needed and self._status.counts_resets(signature) else needed,
            signature=signature,
        )

    def may_play(self, reset: Reset) -> bool:
        """Return whether this process is in the state that the reset's episode must start from."""
        if self._prepared_for and not self.is_env_used:
            return self._prepared_for.request == reset.request
        counts = self._status.counts_resets(reset.signature)
        if reset.entropy or reset.prerequisites or counts is None:
            return False
        if counts:
            return self._reuse and (reset.series, reset.number) == self._next_in_series
        has_seed = reset.arguments.get("seed") is not None
        must_rebuild = has_seed and self._status.constructor_draws.value
        return self._reuse or not (self.is_env_used or must_rebuild)

    def record(self, reset: Reset) -> None:
        self.is_env_used, self._played = True, [*reset.prerequisites, reset.arguments]
        self.had_prerequisites = bool(reset.prerequisites)
        self._next_in_series = None if reset.number is None else (reset.series, reset.number + 1)


def _names(arguments: Arguments) -> list[str]:
    return sorted(name for name, value in arguments.items() if value is not None)
