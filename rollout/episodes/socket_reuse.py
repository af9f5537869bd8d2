"""Finds state that outlives a reset, by comparing episodes on new sockets and on reused ones."""

from collections import defaultdict

from ..pool.journal import Digests
from .episode import Episode
from .reply_fields import digest

_TASK_PREFIX = "the task's "
_SIGNIFICANCE = 0.005
_MAX_EPISODES = 2000


class SocketReuseCheck:
    """Looks for a value that all episodes on new sockets have, and none on reused ones.

    It counts tasks and not episodes, since a task's samples are alike whatever their sockets.
    """

    def __init__(self) -> None:
        self.needs_more = True
        """Whether more episodes could still show a difference between the two kinds."""
        self._fresh: set[int] = set()
        self._reused: set[int] = set()
        self._episodes = 0
        self._constant: Digests = {}
        self._values_on_reused: dict[str, set[int | None]] = defaultdict(set)

    def add(self, episode: Episode, start: Digests) -> None:
        traits = {**start, "the score": hash(episode.reward), "the length": len(episode.steps)}
        traits |= {
            _TASK_PREFIX + key: digest(each) for key, each in (episode.task | episode.meta).items()
        }
        self._episodes += 1
        if not episode.reused_socket:
            kept = self._constant if self._fresh else traits
            self._constant = {name: each for name, each in kept.items() if traits.get(name) == each}
            self._fresh.add(episode.task_index)
        elif self._fresh:
            self._constant = {k: v for k, v in self._constant.items() if traits.get(k) != v}
            self._reused.add(episode.task_index)
            for name in self._constant:
                self._values_on_reused[name].add(traits.get(name))
        settled = self._fresh and all(name.startswith(_TASK_PREFIX) for name in self._constant)
        self.needs_more = not settled and self._episodes < _MAX_EPISODES

    def doubt(self, varying: set[str], times_and_ids: set[str]) -> str | None:
        """Return the doubt's message, if there is cause for one.

        `varying` are the fields that vary within one task, and `times_and_ids` are times and ids.
        """
        fresh, reused = len(self._fresh), len(self._reused)
        share = fresh / (fresh + reused or 1)
        beyond_chance = share**fresh * (1 - share) ** reused < _SIGNIFICANCE
        # New sockets get the first tasks, which may be of one kind if the tasks are sorted.
        given = [name for name in self._constant if name.startswith(_TASK_PREFIX)]
        if any(fresh > 1 or len(self._values_on_reused[name]) == 1 for name in given):
            return None
        for name in sorted(self._constant.keys() - given - times_and_ids):
            others = len(self._values_on_reused[name])
            keeps_counting = name in varying and self._constant[name] == digest(0) and others >= 3
            # Beside a single new socket, anything that is unique to each task would stand out.
            if keeps_counting or (beyond_chance and (fresh > 1 or others == 1)):
                return (
                    f"{name[:100]} was the same in all {fresh:,} tasks on a new socket and in none "
                    f"of the {reused:,} on a reused one, as if something outlived the reset. Host "
                    "the env's code, without --reuse. Or else use --no-reuse (reuse=False), unless "
                    "the env counts its resets: then name the task in each reset"
                )
        return None
