"""What a run's own replies show about its env, by comparing them with each other."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable

from pydantic import BaseModel

from rollout_transports.messages import StepResult

from ..pool.journal import Digests, differences
from .episode import Episode, Job
from .fields import MOST_KEPT, Fields, Form, digest
from .sockets import Sockets

KINDS = ("identical_tasks", "ignored_tasks", "shared_state", "unequal_group")

_IN_FULL = 1000  # steps, after which only one task in `_ONE_IN` is looked at
_ONE_IN = 32
_FEWEST_COPIES = 6  # fewer tasks may all have drawn one secret
_MOST_REPEATS = 12
_CHANCE = 0.001
_SCORE = "the score"


class Trial(BaseModel):
    """What the extra resets at the end of a run showed. A report cannot make them again."""

    listed: bool = False
    """Whether the user chose the tasks, and not only how many seeds to play."""
    repeats: list[list[str]] = []
    """For each task that was reset again, the fields in which it started otherwise."""
    shared: str | None = None
    """A field of one session's state that another session's reset changed."""


class Replies:
    """Compares the episodes of one policy on one env. It keeps a few bytes for each new start."""

    def __init__(self, volatile: Collection[str]) -> None:
        self.trial = Trial()
        self._fields = Fields(volatile)
        self._sockets = Sockets()
        self._steps = 0
        self._unreadable = self._grouped = False
        self._replayed = False  # whether two members of a group were seen to take the same step
        self._starts: defaultdict[tuple[str, ...], set[bytes]] = defaultdict(set)
        self._examples: dict[int, tuple[Job, Digests]] = {}
        self._seen: dict[int, Digests] = {}
        # The fields that were seen to differ: in any two starts; after the same actions; at the
        # same step, whatever the actions; and in one group, with the earliest such step.
        self._in_starts: set[str] = set()
        self._in_play: set[str] = set()
        self._at_a_step: set[str] = set()
        self._in_groups: dict[str, int] = {}
        self._echoes: set[str] | None = None  # the fields of a start that repeat the task
        self._tasks: set[int] = set()
        self._tasks_by_actions: defaultdict[int, set[int]] = defaultdict(set)

    def add(self, job: Job, episode: Episode, *, grouped: bool) -> None:
        """Compare an episode that has finished."""
        self._grouped |= grouped
        if not (start := self._add_start(job, episode)):
            return
        if self._sockets.is_open and episode.reused_socket is not None:
            self._sockets.add(episode, start)
        if self._steps >= _IN_FULL and (
            job.task_index % _ONE_IN or (self.tasks_differ and not grouped)
        ):
            self._fields.count([start])
            return
        self._steps += len(episode.steps) + 1
        try:
            replies = [start, *map(self._fields.digests, episode.steps)]
        except Exception:
            self._unreadable = True
        else:
            self._fields.count(replies)
            self._compare(job, episode, replies, grouped)

    def add_start(self, job: Job, episode: Episode) -> None:
        """Count the first reply of an episode that did not finish."""
        if start := self._add_start(job, episode):
            self._fields.count([start])

    def next_repeat(self) -> Job | None:
        """A task to reset once more, while that could show what the tasks decide."""
        done, steady = len(self.trial.repeats), self._in_starts - self._unsteady() - self._stamps()
        if self._grouped or self._unreadable or done >= _MOST_REPEATS:
            return None
        if not (self.trial.listed or self._undecided()):
            return None
        if not steady or any(self._fields.chance(path) ** done < _CHANCE for path in steady):
            return None
        examples = list(self._examples.values())
        return examples[-1 - done % len(examples)][0]

    def add_repeat(self, job: Job, first: StepResult) -> None:
        _, start = self._examples[job.task_index]
        self.trial.repeats.append(sorted(differences(start, self._fields.digests(first))))

    def to_share(self) -> Job | None:
        """A task with which to try whether sessions share an env, if the replies allow for that."""
        suspect = self._in_play - self._stamps() and not self.trial.shared
        return next(iter(self._examples.values()))[0] if suspect else None

    @property
    def numbers_drift(self) -> bool:
        """Whether a whole number that starts alike goes different ways for the same actions."""
        drifting = self._in_play - self._in_starts
        return any(self._fields.form(path) == "whole" for path in drifting)

    @property
    def tasks_differ(self) -> bool:
        return self._unreadable or bool((self._in_starts | self._in_play) - self._labels())

    @property
    def unequal(self) -> tuple[int, str] | None:
        """The step and the field in which one task's episodes surely got different replies."""
        if not self._in_groups:
            return None
        return self._first_unequal(self._labels() | self._odd_numbers())

    @property
    def distinct_starts(self) -> int | None:
        """How many different first replies there were, or `None` if that is not known.

        Clocks and ids do not count. It is not known if that depends on a field that may be either.
        """
        if self._unreadable or not self._starts:
            return None
        # If episodes differ and only an id tells them apart, that id may be the problem.
        is_clear = self._tasks_decide() or not self.tasks_differ
        labels = self._excused() if is_clear else self._stamps()
        count = self._count_starts(labels)
        undecided = self._undecided() - (self._echoes or set())
        unsure = (undecided | self._odd_numbers() | self._labels()) - labels
        return None if unsure and self._count_starts(labels | unsure) != count else count

    def doubts(self, others: Iterable["Replies"]) -> dict[str, str | None]:
        """The message of each kind. `others` played the same tasks, and may tell them apart."""
        differ = any(each.tasks_differ for each in (self, *others))
        return {
            "identical_tasks": None if differ else self._identical_tasks(),
            "ignored_tasks": self._ignored_tasks(),
            "shared_state": self._shared_state(),
            "unequal_group": self._unequal_group(),
        }

    def _add_start(self, job: Job, episode: Episode) -> Digests | None:
        assert episode.first is not None
        try:
            start = self._fields.digests(episode.first)
        except Exception:  # a reply that cannot be compared is no evidence, and no fault
            self._unreadable = True
            return None
        paths = tuple(sorted(start))
        self._starts[paths].add(array("q", map(start.__getitem__, paths)).tobytes())
        if len(self._examples) < _MOST_REPEATS:
            self._examples.setdefault(job.task_index, (job, start))
            given = set(map(digest, job.task.values()))
            echoes = {path for path, each in start.items() if each in given}
            self._echoes = echoes if self._echoes is None else self._echoes & echoes
        _, earliest = next(iter(self._examples.values()))
        self._in_starts.update(differences(earliest, start))
        return start

    def _compare(self, job: Job, episode: Episode, replies: list[Digests], grouped: bool) -> None:
        task, history = hash(repr((job.task, job.meta))), 0
        for number, reply in enumerate(replies):
            if number:
                history = hash((history, repr(episode.steps[number - 1].action)))
                self._in_play.update(self._differences(history, reply))
                self._at_a_step.update(self._differences(("step", number), reply))
            member = (history, job.task_index, task)
            self._replayed |= bool(grouped and number) and hash(member) in self._seen
            for path in self._differences(member, reply) if grouped else ():
                self._in_groups[path] = min(number, self._in_groups.get(path, number))
        self._in_play.update(self._differences((history, _SCORE), {_SCORE: digest(episode.reward)}))
        if (episode.reward or 0) <= 0:  # poor play gets the same replies from any task
            self._at_a_step.add("reward")
        if len(self._tasks) < MOST_KEPT:
            self._tasks.add(task)
            self._tasks_by_actions[history].add(task)

    def _differences(self, key: object, reply: Digests) -> list[str]:
        """Where a reply differs from the first that had this key."""
        if len(self._seen) >= MOST_KEPT:
            self._seen.clear()
        before = self._seen.setdefault(hash(key), reply)
        return [] if before == reply else list(differences(before, reply))

    def _unsteady(self) -> set[str]:
        """The fields that differed between two plays of one task."""
        return set(self._in_groups).union(*self.trial.repeats)

    def _stamps(self) -> set[str]:
        varied = self._in_starts | self._in_play | self._at_a_step | self._unsteady()
        return {path for path in varied if self._fields.form(path) == "stamp"}

    def _unique(self, paths: set[str], *forms: Form) -> set[str]:
        fields = self._fields
        return {path for path in paths if fields.form(path) in forms and fields.is_unique(path)}

    def _in_steps(self, form: Form) -> set[str]:
        """The fields of this form in which a group's steps differed, and its starts did not."""
        later = (path for path, step in self._in_groups.items() if step)
        return {path for path in later if self._fields.form(path) == form}

    def _labels(self) -> set[str]:
        """The fields that only name an episode, or say when it was or how long a step took."""
        return self._stamps() | self._unique(self._unsteady(), "id") | self._in_steps("fraction")

    def _odd_numbers(self) -> set[str]:
        """Numbers that may be ids or timings, but may as well be the problem itself."""
        return self._in_steps("whole") | self._unique(self._unsteady(), "whole", "fraction")

    def _tasks_decide(self) -> bool:
        """Whether some field differs between tasks, and never between two plays of one."""
        varied = self._in_starts | self._in_play if self._replayed else self._in_starts
        return bool(varied - self._unsteady() - self._stamps() - {_SCORE})

    def _excused(self) -> set[str]:
        return self._labels() | (self._odd_numbers() if self._tasks_decide() else set())

    def _undecided(self) -> set[str]:
        """The fields of a start that may be ids, as long as no task has been reset twice."""
        tried = self._grouped or self.trial.repeats
        return set() if tried else self._unique(self._in_starts, "id", "whole", "fraction")

    def _count_starts(self, left_out: set[str]) -> int:
        kept = (
            hash(tuple(x for x in zip(paths, array("q", row), strict=True) if x[0] not in left_out))
            for paths, rows in self._starts.items()
            for row in rows
        )
        return len(set(kept))

    def _first_unequal(self, excused: set[str]) -> tuple[int, str] | None:
        return min(((n, p) for p, n in self._in_groups.items() if p not in excused), default=None)

    def _identical_tasks(self) -> str | None:
        copies = set().union(*(each for each in self._tasks_by_actions.values() if len(each) > 1))
        if not self._at_a_step - self._labels():  # whatever the actions, as a model words them anew
            copies = self._tasks
        if len(copies) < max(_FEWEST_COPIES, len(self._tasks) / 2):
            return None
        return (
            f"the tasks all start alike, and {len(copies):,} that were compared went the same way, "
            "so they may be copies of one. The env may ignore the seed or know an argument by "
            "another name: give tasks that it takes (--tasks, --reset)"
        )

    def _ignored_tasks(self) -> str | None:
        random = set().union(*self.trial.repeats) - self._excused()
        if not (self.trial.listed and random) or self._in_starts - random - self._excused():
            return None
        return (
            f"a task that was reset again started otherwise (in {min(random)[:200]!r}), and no "
            "part of the first reply follows the task, so the env seems to ignore the tasks and "
            "draw its own. Give arguments that its reset takes, or play it without tasks"
        )

    def _shared_state(self) -> str | None:
        if field := self.trial.shared:
            return (
                f"one session's reset changed {field[:100]!r} in another's state, so they share an "
                "env. Have the server build one for each session, or use --concurrency 1 (size=1)"
            )
        return self._sockets.doubt(self._unsteady(), self._labels())

    def _unequal_group(self) -> str | None:
        unequal = self._first_unequal(self._excused())
        if not unequal and len(self._tasks) > 1 and not self._tasks_decide():
            ids = self._unique(self._unsteady(), "id") - self._stamps()  # which may be the problem
            unequal = self._first_unequal(self._excused() - ids)
        if not unequal:
            return None
        step, field = unequal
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
