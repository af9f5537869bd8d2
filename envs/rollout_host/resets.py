"""Reads a session's resets, and says whether its process may play the next one itself."""

import zlib
from typing import Any

from rollout_transports import hosting

from .status import KINDS, Board
from .worker import Arguments, Duty, Reset, Worker, lasting


class Resets:
    def __init__(self, worker: Worker, board: Board) -> None:
        self.has_played = False
        """Whether the env has been changed since it was built, by a reset, a step or a tool."""
        self.has_earlier = False
        """Whether its episode rests on resets that came before its own."""
        self._board, self._reuse = board, worker.reuse
        handover = worker.handover if worker.duty is not Duty.BUILD else None
        self._next_deal: tuple[str | None, int] | None = None
        self._prepared = handover and handover.reset
        self._so_far: list[Arguments] = worker.handover.reset.earlier if worker.handover else []

    def read(self, request: bytes, message: dict[str, Any], arguments: Arguments) -> Reset:
        """Raises `ValueError` if what our client adds to the frame is bad."""
        deal, series, entropy = map(message.get, (hosting.DEAL, hosting.SERIES, hosting.ENTROPY))
        if not (deal is None or (type(deal) is int and deal >= 0)):
            raise ValueError(f"'{hosting.DEAL}' must be a whole number from 0 up")
        if not (isinstance(series, str | None) and isinstance(entropy, str | None)):
            raise ValueError(f"'{hosting.SERIES}' and '{hosting.ENTROPY}' must be text")
        # Some envs keep a data set from one reset to the next, so a later one may leave it out.
        so_far = [] if message.get(hosting.ANEW) or self._reuse else self._so_far
        names = _names(arguments)
        earlier = [each for each in so_far if lasting(each).keys() - names]
        kind = (
            zlib.crc32(ascii([sorted(_names(e)) for e in (*earlier, arguments)]).encode()) % KINDS
        )
        if earlier and self._board.counts(kind):
            earlier = so_far
        return Reset(
            request=request,
            arguments=arguments,
            deal=deal,
            series=series,
            entropy=entropy,
            earlier=earlier,
            kind=kind,
        )

    def may_play(self, reset: Reset) -> bool:
        """Say whether this process stands where that episode must start."""
        if self._prepared and not self.has_played:
            return self._prepared.request == reset.request
        counts = self._board.counts(reset.kind)
        if reset.entropy or reset.earlier or counts is None:
            return False
        if counts:
            return self._reuse and (reset.series, reset.deal) == self._next_deal
        needs_seed = self._board.constructor_draws and reset.arguments.get("seed") is not None
        return self._reuse or not (self.has_played or needs_seed)

    def note_played(self, reset: Reset) -> None:
        self.has_played, self._so_far = True, [*reset.earlier, reset.arguments]
        self.has_earlier = bool(reset.earlier)
        self._next_deal = None if reset.deal is None else (reset.series, reset.deal + 1)


def _names(arguments: Arguments) -> set[str]:
    return {name for name, value in arguments.items() if value is not None}
