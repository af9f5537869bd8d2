"""Tells a run how far an episode has come, so that the run can keep it against a kill."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from .episode import Decision, Episode


class Keeper(Protocol):
    """Keeps the progress of one job."""

    def note(self, episode: Episode, decided: Decision | None = None) -> bool:
        """Note that the policy is to be asked or has `decided`, and return whether to `save`."""

    async def save(self) -> None:
        """Store what was last noted."""


next_keeper: ContextVar[Keeper | None] = ContextVar("next_keeper", default=None)
"""The keeper of the job that the current task is about to play."""
_playing: ContextVar[tuple[Keeper, Episode] | None] = ContextVar("kept_episode", default=None)


@contextmanager
def keeping(keeper: Keeper, episode: Episode) -> Iterator[None]:
    """Give this episode the keeper, and keep it from any episode that its policy plays itself."""
    outer_keeper, outer = next_keeper.set(None), _playing.set((keeper, episode))
    try:
        yield
    finally:
        next_keeper.reset(outer_keeper)
        _playing.reset(outer)


async def keep_failed_try() -> None:
    """Keep the episode's turns, before its model is asked again at the same step."""
    if playing := _playing.get():
        keeper, episode = playing
        if episode.views:  # the turn is in a player's view
            episode.views.add_turns(episode)
        if keeper.note(episode):
            await keeper.save()
