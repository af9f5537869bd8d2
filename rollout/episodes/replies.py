"""What a run's own replies show about its env. It looks at a sample, and plays nothing more."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from rollout_transports.messages import StepResult

from ..pool.journal import Digests, differences, digests
from .episode import Episode, Job, Step

KINDS = ("identical_tasks", "shared_state", "unequal_group")

_IN_FULL = 1000  # steps, after which only one task in `_ONE_IN` is looked at
_ONE_IN = 32
_MOST_KEPT = 5000
_FEWEST_COPIES = 6  # fewer tasks may all have drawn one secret
_GIVEN = "the task's "
_CHANCE = 0.005
_NOISE = re.compile(
    r"(^|[._])((session|episode|request|trace|run|instance|env)_?(id|uuid|hash)|pid|timestamp"
    r"|elapsed|duration|latency|\w+_time)(_m?s|_seconds)?$",
    re.IGNORECASE,
)
_COUNTER = re.compile(
    r"(n_|num_|current_)?(step|turn|move|attempt|round|tick)s?"
    r"(_(count|number|num|index|left|remaining|taken|used))?|count|counter"
)


def plain(value: Any) -> Any:
    """An observation or a state as JSON, whatever type the adapter gave it."""
    return to_jsonable_python(value, bytes_mode="hex", fallback=_plain)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", None)


_is_noise = functools.lru_cache(4096)(_NOISE.search)


class Replies:
    def __init__(self, volatile: Collection[str]) -> None:
        self.unequal: tuple[int, str] | None = None
        """The step and the field in which one task's episodes got different replies."""
        self.tasks_differ = False
        self.jumping: str | None = None
        """A count of steps that moved by several different amounts for one action."""
        self._volatile = volatile
        self._steps = 0
        self._start: Any = None
        self._digested: dict[int, Digests] = {}
        self._seen: dict[int, Digests] = {}  # by the actions so far, and for groups by the task too
        self._stories: dict[int, set[int]] = defaultdict(set)  # the tasks with each whole episode
        self._only_story: int | None = None  # if every episode was paid, with the same replies
        self._tasks: set[int] = set()
        self._moves: dict[tuple[str, str, int | None], set[int]] = defaultdict(set)
        self._sockets = _Sockets()

    def add(self, job: Job, episode: Episode, *, grouped: bool) -> None:
        """`episode` has finished."""
        first = episode.first
        assert first is not None
        if self._sockets.is_open and episode.reused_socket is not None:
            self._sockets.add(episode, self._digests(first))
        sampled = self._steps < _IN_FULL or job.task_index % _ONE_IN == 0
        if sampled:
            self._steps += len(episode.steps) + 1
            self._watch_counters(episode)
        grouped = grouped and sampled and not self.unequal
        if not (grouped or (not self.tasks_differ and (sampled or self._starts_otherwise(first)))):
            return
        task = hash(repr((job.task, job.meta)))
        history = story = 0
        replies: list[StepResult | Step] = [first, *episode.steps]
        for number, reply in enumerate(replies):
            history = hash((history, repr(getattr(reply, "action", None))))
            seen = self._digests(reply)
            story = hash((story, *seen.values()))
            if not self.tasks_differ and self._differs(history, seen):
                self.tasks_differ = True
            if grouped and (field := self._differs(hash((history, job.task_index, task)), seen)):
                self.unequal, grouped = (number, field), False
            if self.tasks_differ and not grouped:
                return
        if self._differs(hash((history, "score")), {"score": hash(episode.reward)}):
            self.tasks_differ = True
        if len(self._tasks) < _MOST_KEPT:
            self._stories[hash((story, history))].add(task)
            self._only_story = self._only_story if self._tasks else story
            if story != self._only_story or (episode.reward or 0) <= 0:
                self._only_story = None
            self._tasks.add(task)

    def doubts(self, others: Iterable["Replies"]) -> dict[str, str | None]:
        """The message of each kind. `others` played the same tasks, and may tell them apart."""
        differ = any(each.tasks_differ for each in (self, *others))
        return {
            "identical_tasks": None if differ else self._identical_tasks(),
            "shared_state": self._shared_state(),
            "unequal_group": self._unequal_group(),
        }

    @property
    def distinct_starts(self) -> int | None:
        """How many different first replies there were, or `None` if that is not known."""
        return None

    def _identical_tasks(self) -> str | None:
        if not (copies := self.copies()):
            return None
        return (
            f"the tasks all start alike, and {copies:,} that were compared went the same way, so "
            "they may be copies of one. The env may ignore the seed or know an argument by another "
            "name: give tasks that it takes (--tasks, --reset)"
        )

    def _shared_state(self) -> str | None:
        if field := self.jumping:
            return (
                f"{field[:100]!r} jumps from step to step, as if sessions shared one env. Have the "
                "server build one for each session, or use --concurrency 1 (size=1)"
            )
        if carried := self.carried_over():
            what, fresh, reused = carried
            return (
                f"{what[:100]} was the same in all {fresh:,} tasks on a new socket and in none "
                f"of the {reused:,} on a reused one, as if something outlived the reset. Fix the "
                "env, or use --no-reuse (reuse=False); if it counts its resets to walk through "
                "tasks, name the task in each reset instead"
            )
        return None

    def _unequal_group(self) -> str | None:
        if not self.unequal:
            return None
        step, field = self.unequal
        how = (
            "got different replies to the same actions"
            if step
            else "started from different observations"
        )
        return (
            f"members of one group {how} (in {field[:200]!r}), so they are different problems; "
            "make the env's reset honour its seed, or host it and use --same-start (same_start=), "
            "or declare the field volatile (--volatile) if it is only a clock or an id"
        )

    def copies(self) -> int:
        """How many different tasks were seen to go as another did, if none was seen to differ."""
        twins = {task for tasks in self._stories.values() if len(tasks) > 1 for task in tasks}
        if self._only_story is not None:  # whatever the actions, as a model words them anew
            twins = self._tasks
        enough = len(twins) >= max(_FEWEST_COPIES, len(self._tasks) / 2)
        return len(twins) if enough and not self.tasks_differ else 0

    def carried_over(self) -> tuple[str, int, int] | None:
        """What was alike on all new sockets and never so on reused ones, and how many of each."""
        return self._sockets.verdict()

    def _starts_otherwise(self, first: StepResult) -> bool:
        """A quick look at every episode, since tasks may be sorted."""
        start, self._start = self._start, repr(_shown(first))
        return bool(start != self._start)

    def _differs(self, key: int, seen: Digests) -> str | None:
        if len(self._seen) >= _MOST_KEPT:
            self._seen.clear()
        before = self._seen.setdefault(key, seen)
        return None if before == seen else next(differences(before, seen))

    def _digests(self, reply: StepResult | Step) -> Digests:
        text = to_json(_shown(reply), bytes_mode="hex", fallback=_plain)
        if (
            known := self._digested.get(key := hash((text, repr(reply.reward), reply.done)))
        ) is None:
            if len(self._digested) >= _MOST_KEPT:
                self._digested.clear()
            known = self._digested[key] = self._digest(reply)
        return known

    def _digest(self, reply: StepResult | Step) -> Digests:
        fields = plain(_shown(reply))
        named = fields if isinstance(fields, dict) else {"observation": fields}
        found = digests(StepResult(named, reply.reward, reply.done), self._volatile)
        return {path: digest for path, digest in found.items() if not _is_noise(path)}

    def _watch_counters(self, episode: Episode) -> None:
        before = episode.first and episode.first.observation
        names = _fields(before).keys() if not self.jumping else ()
        for name in (each for each in names if _COUNTER.fullmatch(str(each))):
            count = _fields(before)[name]
            for step in episode.steps:
                was, count = count, _fields(step.observation).get(name)
                if type(was) is type(count) is int and len(self._moves) < _MOST_KEPT:
                    since = was if name.startswith("count") else None  # it may count anything
                    (moves := self._moves[name, repr(step.action), since]).add(count - was)
                    if len(moves) >= 3 and max(map(abs, moves)) >= 3:
                        self.jumping = name


def _shown(reply: StepResult | Step) -> Any:
    """An env with tools may have no observation, and put its question in the metadata."""
    empty = isinstance(reply.observation, dict) and not reply.observation
    return reply.metadata if empty else reply.observation


def _fields(observation: Any) -> dict[str, Any]:
    return observation if isinstance(observation, dict) else getattr(observation, "__dict__", {})


class _Sockets:
    """Compares episodes on new sockets with those on reused ones, until nothing sets them apart.

    It counts tasks, since a task's samples are alike whatever their sockets.
    """

    def __init__(self) -> None:
        self._fresh: set[int] = set()
        self._reused: set[int] = set()
        self.is_open = True
        self._episodes = 0
        self._constant: Digests = {}
        self._others: dict[str, set[int | None]] = defaultdict(set)

    def add(self, episode: Episode, start: Digests) -> None:
        traits = {**start, "the score": hash(episode.reward), "the length": len(episode.steps)}
        traits |= {
            _GIVEN + key: hash(repr(each)) for key, each in (episode.task | episode.meta).items()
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
                self._others[name].add(traits.get(name))
        settled = self._fresh and all(name.startswith(_GIVEN) for name in self._constant)
        self.is_open = not settled and self._episodes < 2000

    def verdict(self) -> tuple[str, int, int] | None:
        fresh, reused = len(self._fresh), len(self._reused)
        share = fresh / (fresh + reused or 1)
        beyond_chance = share**fresh * (1 - share) ** reused < _CHANCE
        # New sockets get the first tasks, which may be of one kind if the tasks are sorted.
        given = [name for name in self._constant if name.startswith(_GIVEN)]
        if any(fresh > 1 or len(self._others[name]) == 1 for name in given):
            return None
        for name, value in self._constant.items():
            if name in given:
                continue
            others = len(self._others[name])
            counts_on = _COUNTER.fullmatch(name) and value == hash("0") and others >= 3
            # Beside a single new socket, anything that is unique to each task would stand out.
            if counts_on or (beyond_chance and (fresh > 1 or others == 1)):
                return name, fresh, reused
        return None
