"""Compares a run's replies with each other, to find envs that ignore tasks or share state.

A "start" is an episode's first reply. A "label" is a field that only identifies an episode or gives
a time, so that a difference in it says nothing about the problem that was posed.
"""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable

from pydantic import BaseModel

from rollout_transports.messages import StepResult

from ..pool.journal import Digests, differences
from .episode import Episode, Job, shared_steps
from .group_scoring import OWN_SCORE
from .reply_fields import MAX_ENTRIES, Form, ReplyFields, digest
from .socket_reuse import SocketReuseCheck

REPLY_DOUBTS = ("identical_tasks", "ignored_tasks", "shared_state", "unequal_group")

_STEPS_COMPARED_IN_FULL = 1000  # after that, only one task in `_TASK_STRIDE` is compared
_TASK_STRIDE = 32
_MIN_COPIES = 6  # fewer tasks could be the same problem by chance
_MAX_REPEATS = 12
_SIGNIFICANCE = 0.001
_SCORE = "the score"


class ExtraResets(BaseModel):
    """What the extra resets at the end of a run showed. It is stored, as a report cannot reset."""

    listed: bool = False
    """Whether the user chose the tasks, and not only how many seeds to play."""
    repeats: list[list[str]] = []
    """For each task that was reset again, the fields in which the two starts differed."""
    shared: str | None = None
    """A field of one session's state that another session's reset changed."""


class ReplyComparison:
    """Compares the episodes of one policy on one env, keeping a few bytes for each new start."""

    def __init__(self, volatile: Collection[str]) -> None:
        self.trial = ExtraResets()
        self._fields = ReplyFields(volatile)
        self._socket_reuse = SocketReuseCheck()
        self._steps = 0
        self._unreadable = self._grouped = False
        self._saw_same_step = False  # whether two members of a group took the same step
        self._starts: defaultdict[tuple[str, ...], set[bytes]] = defaultdict(set)
        self._examples: dict[int, tuple[Job, Digests]] = {}
        self._seen: dict[int, Digests] = {}
        # The fields that were seen to differ: in any two starts; after the same actions; at the
        # same step, whatever the actions; and in one group, with the earliest such step.
        self._differ_at_start: set[str] = set()
        self._differ_in_play: set[str] = set()
        self._differ_at_step: set[str] = set()
        self._differ_in_group: dict[str, int] = {}
        self._echoes: set[str] | None = None  # the fields of a start that repeat the task
        self._tasks: set[int] = set()
        self._tasks_by_actions: defaultdict[int, set[int]] = defaultdict(set)

    def add(self, job: Job, episode: Episode, *, grouped: bool) -> None:
        """Compare an episode that has finished."""
        self._grouped |= grouped
        if episode.branched_from:
            return self._add_branch(job, episode)
        if not (start := self._add_start(job, episode)):
            return
        if self._socket_reuse.needs_more and episode.reused_socket is not None:
            self._socket_reuse.add(episode, start)
        if self._steps >= _STEPS_COMPARED_IN_FULL and (
            job.task_index % _TASK_STRIDE or (self.tasks_differ and not grouped)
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
        if not episode.branched_from and (start := self._add_start(job, episode)):
            self._fields.count([start])

    def next_repeat(self) -> Job | None:
        """Return a task to reset again, while that could show which fields depend on the task."""
        done, steady = (
            len(self.trial.repeats),
            self._differ_at_start - self._random_fields() - self._stamps(),
        )
        if self._grouped or self._unreadable or done >= _MAX_REPEATS:
            return None
        if not (self.trial.listed or self._possible_ids()):
            return None
        if not steady or any(
            self._fields.commonest_share(path) ** done < _SIGNIFICANCE for path in steady
        ):
            return None
        examples = list(self._examples.values())
        return examples[-1 - done % len(examples)][0]

    def add_repeat(self, job: Job, first: StepResult) -> None:
        """Compare a repeated reset with the task's earlier start."""
        _, start = self._examples[job.task_index]
        self.trial.repeats.append(sorted(differences(start, self._fields.digests(first))))

    def task_for_sharing_check(self) -> Job | None:
        """Return a task for testing whether sessions share an env, if the replies suggest so."""
        suspect = self._differ_in_play - self._stamps() and not self.trial.shared
        return next(iter(self._examples.values()))[0] if suspect else None

    @property
    def numbers_drift(self) -> bool:
        """Whether an integer that always starts the same differs after the same actions."""
        drifting = self._differ_in_play - self._differ_at_start
        return any(self._fields.form(path) == "whole" for path in drifting)

    @property
    def tasks_differ(self) -> bool:
        """Whether any field but a label has differed between episodes."""
        return self._unreadable or bool(
            (self._differ_at_start | self._differ_in_play) - self._labels()
        )

    @property
    def unequal(self) -> tuple[int, str] | None:
        """The first step and field in which one task's episodes surely got different replies."""
        if not self._differ_in_group:
            return None
        return self._first_unequal(self._labels() | self._ambiguous_numbers())

    @property
    def distinct_starts(self) -> int | None:
        """The number of different starts, ignoring times and ids.

        It is `None` if the number depends on a field that may or may not be an id.
        """
        if self._unreadable or not self._starts:
            return None
        # If episodes differ and only an id tells them apart, that id may be the problem.
        is_clear = self._depends_on_task() or not self.tasks_differ
        labels = self._ignored_fields() if is_clear else self._stamps()
        count = self._count_starts(labels)
        undecided = self._possible_ids() - (self._echoes or set())
        unsure = (undecided | self._ambiguous_numbers() | self._labels()) - labels
        return None if unsure and self._count_starts(labels | unsure) != count else count

    def doubts(self, others: Iterable["ReplyComparison"]) -> dict[str, str | None]:
        """Return each kind's message. `others` saw the same tasks, and may have told them apart."""
        differ = any(each.tasks_differ for each in (self, *others))
        return {
            "identical_tasks": None if differ else self._identical_tasks(),
            "ignored_tasks": self._ignored_tasks(),
            "shared_state": self._shared_state(),
            "unequal_group": self._unequal_group(),
        }

    def _add_branch(self, job: Job, episode: Episode) -> None:
        """Compare a branch's own steps. The others, and any id that it inherits, are copies."""
        if self._steps >= _STEPS_COMPARED_IN_FULL and job.task_index % _TASK_STRIDE:
            return
        self._steps += len(own := episode.steps[shared_steps(episode) :])
        try:
            replies = list(map(self._fields.digests, own))
        except Exception:
            self._unreadable = True
        else:
            self._compare(job, episode, replies, grouped=True)

    def _add_start(self, job: Job, episode: Episode) -> Digests | None:
        assert episode.first is not None
        try:
            start = self._fields.digests(episode.first)
        except Exception:  # a reply that cannot be compared must not fail the run
            self._unreadable = True
            return None
        paths = tuple(sorted(start))
        self._starts[paths].add(array("q", map(start.__getitem__, paths)).tobytes())
        if len(self._examples) < _MAX_REPEATS:
            self._examples.setdefault(job.task_index, (job, start))
            given = set(map(digest, job.task.values()))
            echoes = {path for path, each in start.items() if each in given}
            self._echoes = echoes if self._echoes is None else self._echoes & echoes
        _, earliest = next(iter(self._examples.values()))
        self._differ_at_start.update(differences(earliest, start))
        return start

    def _compare(self, job: Job, episode: Episode, replies: list[Digests], grouped: bool) -> None:
        """Compare `replies`, which are the episode's last, with earlier ones."""
        task, history = hash(repr((job.task, job.meta))), 0
        first = len(episode.steps) + 1 - len(replies)
        for step in episode.steps[: max(first - 1, 0)]:
            history = hash((history, repr(step.action)))
        for number, reply in enumerate(replies, first):
            if number:
                history = hash((history, repr(episode.steps[number - 1].action)))
                self._differ_in_play.update(self._differences(history, reply))
                self._differ_at_step.update(self._differences(("step", number), reply))
            member = (history, job.task_index, task)
            self._saw_same_step |= bool(grouped and number) and hash(member) in self._seen
            for path in self._differences(member, reply) if grouped else ():
                self._differ_in_group[path] = min(number, self._differ_in_group.get(path, number))
        score = episode.metrics.get(OWN_SCORE, episode.reward)  # a rank depends on the others too
        self._differ_in_play.update(self._differences((history, _SCORE), {_SCORE: digest(score)}))
        if (score or 0) <= 0:  # poor play gets the same replies from any task
            self._differ_at_step.add("reward")
        if len(self._tasks) < MAX_ENTRIES and not episode.branched_from:
            self._tasks.add(task)
            self._tasks_by_actions[history].add(task)

    def _differences(self, key: object, reply: Digests) -> list[str]:
        """Return the fields in which a reply differs from the first that had this key."""
        if len(self._seen) >= MAX_ENTRIES:
            self._seen.clear()
        before = self._seen.setdefault(hash(key), reply)
        return [] if before == reply else list(differences(before, reply))

    def _random_fields(self) -> set[str]:
        """Return the fields that differed between two episodes of one task."""
        return set(self._differ_in_group).union(*self.trial.repeats)

    def _stamps(self) -> set[str]:
        varied = (
            self._differ_at_start
            | self._differ_in_play
            | self._differ_at_step
            | self._random_fields()
        )
        return {path for path in varied if self._fields.form(path) == "stamp"}

    def _unique(self, paths: set[str], *forms: Form) -> set[str]:
        fields = self._fields
        return {path for path in paths if fields.form(path) in forms and fields.is_unique(path)}

    def _differ_after_start(self, form: Form) -> set[str]:
        """Return the fields of this form in which a group's steps differed, but not its starts."""
        later = (path for path, step in self._differ_in_group.items() if step)
        return {path for path in later if self._fields.form(path) == form}

    def _labels(self) -> set[str]:
        """Return the fields that only identify an episode, or give a time or a duration."""
        return (
            self._stamps()
            | self._unique(self._random_fields(), "id")
            | self._differ_after_start("fraction")
        )

    def _ambiguous_numbers(self) -> set[str]:
        """Return the numeric fields that may be ids or timings, or else the problem itself."""
        return self._differ_after_start("whole") | self._unique(
            self._random_fields(), "whole", "fraction"
        )

    def _depends_on_task(self) -> bool:
        """Return whether some field differs between tasks, and never within one task."""
        varied = (
            self._differ_at_start | self._differ_in_play
            if self._saw_same_step
            else self._differ_at_start
        )
        return bool(varied - self._random_fields() - self._stamps() - {_SCORE})

    def _ignored_fields(self) -> set[str]:
        return self._labels() | (self._ambiguous_numbers() if self._depends_on_task() else set())

    def _possible_ids(self) -> set[str]:
        """Return the fields of a start that may be ids, until some task has been reset twice."""
        tried = self._grouped or self.trial.repeats
        return set() if tried else self._unique(self._differ_at_start, "id", "whole", "fraction")

    def _count_starts(self, left_out: set[str]) -> int:
        kept = (
            hash(tuple(x for x in zip(paths, array("q", row), strict=True) if x[0] not in left_out))
            for paths, rows in self._starts.items()
            for row in rows
        )
        return len(set(kept))

    def _first_unequal(self, excused: set[str]) -> tuple[int, str] | None:
        return min(
            ((n, p) for p, n in self._differ_in_group.items() if p not in excused), default=None
        )

    def _identical_tasks(self) -> str | None:
        copies = set().union(*(each for each in self._tasks_by_actions.values() if len(each) > 1))
        # A model seldom repeats an action exactly, so also compare regardless of the actions.
        if not self._differ_at_step - self._labels():
            copies = self._tasks
        if len(copies) < max(_MIN_COPIES, len(self._tasks) / 2):
            return None
        return (
            f"the tasks all start alike, and {len(copies):,} that were compared went the same way, "
            "so they may be copies of one. The env may ignore the seed or know an argument by "
            "another name: give tasks that it takes (--tasks, --reset)"
        )

    def _ignored_tasks(self) -> str | None:
        random = set().union(*self.trial.repeats) - self._ignored_fields()
        if (
            not (self.trial.listed and random)
            or self._differ_at_start - random - self._ignored_fields()
        ):
            return None
        return (
            f"a task that was reset again started differently (in {min(random)[:200]!r}), and no "
            "part of the first reply follows the task, so the env seems to ignore the tasks and "
            "draw its own. Give arguments that its reset takes, or play it without tasks"
        )

    def _shared_state(self) -> str | None:
        if field := self.trial.shared:
            return (
                f"one session's reset changed {field[:100]!r} in another's state, so they share an "
                "env. Have the server build one for each session, or use --concurrency 1 (size=1)"
            )
        return self._socket_reuse.doubt(self._random_fields(), self._labels())

    def _unequal_group(self) -> str | None:
        unequal = self._first_unequal(self._ignored_fields())
        if not unequal and len(self._tasks) > 1 and not self._depends_on_task():
            ids = self._unique(self._random_fields(), "id") - self._stamps()
            unequal = self._first_unequal(self._ignored_fields() - ids)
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
