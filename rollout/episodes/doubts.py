"""Finds reasons to distrust a mean score in the episodes that it was taken over."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable

from rollout_transports.concurrency import TaskOwner
from rollout_transports.redaction import redacted_text

from ..options.jobs import MAX_UNKNOWN
from ..pool.pool import Pool
from .episode import Episode, Job
from .extra_resets import check_for_sharing
from .reply_comparison import REPLY_DOUBTS, ReplyComparison
from .rules import ABSENT, FINISHED, failure_of, why_failed
from .tally import Category, Tally

KINDS = (
    *REPLY_DOUBTS,
    *("forfeits", "failures", "restarts", "unrewarded", "no_steps"),
    *("ignored_argument", "withheld_secret"),
)
_MAX_CAUTIONS = 20
_SMALL_SHARE = 0.05
_LARGE_SHARE = 0.2
_MIN_FORFEITS = 3  # before they are said to outscore the other episodes
_MIN_TRAINING_EPISODES = 20  # before a share is worth a warning


class Doubt(dict[str, str]):
    """A reason to distrust a score. It is a dict, so it can be written as JSON."""

    @property
    def kind(self) -> str:
        """A name that programs can test, such as `"forfeits"`."""
        return self["kind"]

    @property
    def message(self) -> str:
        """What was seen, and the setting that fixes it."""
        return self["message"]


class DoubtFinder:
    """Looks for doubts in the episodes of one policy on one env, in bounded memory.

    The caller keeps `tally` up to date. `volatile` fields are not compared. `grouped` says that
    each task is played several times, and `training` tolerates more failures.
    """

    def __init__(
        self, tally: Tally, volatile: Collection[str], *, grouped: bool, training: bool = False
    ) -> None:
        self.replies = ReplyComparison(volatile)
        self._tally, self._grouped, self._training = tally, grouped, training
        self._tolerated = _SMALL_SHARE if training else MAX_UNKNOWN
        self._first_failure: str | None = None
        self._first_forfeit: str | None = None
        self._cautions: dict[str, str] = {}
        self._caution_counts: Counter[str] = Counter()

    def observe(self, job: Job, episode: Episode, category: Category) -> None:
        """Compare the episode's replies with earlier ones, and keep examples for the messages."""
        if episode.outcome in FINISHED and episode.first is not None:
            self.replies.add(job, episode, grouped=self._grouped)
        elif episode.first is not None:
            self.replies.add_start(job, episode)
        for key, message in episode.cautions.items():
            if key in self._cautions or len(self._cautions) < _MAX_CAUTIONS:
                self._cautions.setdefault(key, message)
                self._caution_counts[key] += 1
        if category == "failed" and self._first_failure is None:
            self._first_failure = why_failed(episode) or ""
        elif category == "forfeited" and self._first_forfeit is None:
            self._first_forfeit = _describe_forfeit(episode)

    def find(self, others: Iterable["DoubtFinder"] = ()) -> list[Doubt]:
        """Return the doubts. `others` saw the same tasks, and may have shown that they differ."""
        found = self.replies.doubts(each.replies for each in others)
        for kind in dict.fromkeys(key.partition(" ")[0] for key in self._cautions):
            found[kind] = found.get(kind) or self._from_cautions(kind)
        if self._tally.episodes >= (_MIN_TRAINING_EPISODES if self._training else 1):
            found |= {
                "forfeits": self._forfeits(),
                "failures": self._failures() or self._failed_metric(),
                "restarts": self._restarts(),
                "unrewarded": self._absent_score_field() or self._never_rewarded(),
                "no_steps": self._no_steps(),
            }
        return [Doubt(kind=k, message=redacted_text(text)) for k, text in found.items() if text]

    def _share(self, count: int) -> float:
        return count / (self._tally.episodes or 1)

    def _of_all(self, count: int) -> str:
        return f"{count:,} of {self._tally.episodes:,} episodes"

    def _from_cautions(self, kind: str) -> str | None:
        messages = [
            f"in {self._of_all(count)}, {self._cautions[key]}"
            for key, count in self._caution_counts.items()
            if key.partition(" ")[0] == kind
            # An unknown field in only a few actions is the policy's mistake, not the setup's.
            and (not key.endswith(" of the action") or self._share(count) > 0.5)
        ]
        return ". And ".join(messages[:3]) or None

    def _forfeits(self) -> str | None:
        forfeits, played = self._tally.rewards["forfeited"], self._tally.rewards["rewarded"]
        enough = min(forfeits.count, played.count, forfeits.weight, played.weight) >= _MIN_FORFEITS
        if enough and forfeits.mean > played.mean:
            scores = f", and score {forfeits.mean:.3g} where those played score {played.mean:.3g}"
        elif self._share(forfeits.count) >= _LARGE_SHARE:
            scores = ""
        else:
            return None
        return (
            f"{self._of_all(forfeits.count)} ended with no valid action{scores}. Fix the prompt, "
            f"or price it with --forfeit-reward (forfeit_reward=). {self._first_forfeit}"
        )

    def _failures(self) -> str | None:
        failures = self._tally.failures
        if self._share(failures.total()) <= self._tolerated:
            return None
        kinds = ", ".join(f"{count:,} {name}" for name, count in failures.most_common())
        fix = ""  # in an evaluation, the message about unknown episodes gives it
        if self._training and failures.keys() & {"env_error", "timeout"}:
            fix = " If the actions cause that, price it with penalty=."
        return (
            f"{self._of_all(failures.total())} have no score ({kinds}).{fix} "
            f"The first: {self._first_failure!s:.300}"
        )

    def _failed_metric(self) -> str | None:
        for name in self._tally.metric_names:
            if self._share(count := self._tally.score_errors[name]) > self._tolerated:
                return (
                    f"the metric {name} failed on {self._of_all(count)}, and its mean leaves them "
                    "out. Fix it, and use `rollout rescore`"
                )
        return None

    def _restarts(self) -> str | None:
        if self._share(count := self._tally.redrawn) <= self._tolerated:
            return None
        fix = ". If links are dropping, host the env, or make it honour its seed"
        message = f"{self._of_all(count)} were second tries, which favour the short and the lucky"
        return message + fix if self._training else message

    def _never_rewarded(self) -> str | None:
        """Warn in training, which would go on with rewards of 0. An evaluation has no mean then."""
        count = self._tally.rewards["unrewarded"].count
        if not (self._training and count) or self._tally.rewards["rewarded"].count:
            return None
        return (
            f"{self._of_all(count)} finished with no reward, and none with one. If the env "
            "keeps its score in a field, name that with score="
        )

    def _absent_score_field(self) -> str | None:
        for name, count in self._tally.score_errors.items():
            if name.endswith(ABSENT) and count == self._tally.completed:
                return (
                    f"the field of the {name.removesuffix(ABSENT)} score was in none of the "
                    f"{count:,} episodes, all truncated ({self._tally.first_score_errors[name]}). "
                    "Check its path, or raise --max-steps"
                )
        return None

    def _no_steps(self) -> str | None:
        if self._share(count := self._tally.rewards["no_steps"].count) < _SMALL_SHARE:
            return None
        return (
            f"{self._of_all(count)} were done at the reset, so the policy never played. Read "
            "the first observation for the env's reason, such as a missing key, and check --reset"
        )


def _describe_forfeit(episode: Episode) -> str:
    info = episode.last_decision and episode.last_decision.info
    text = info.get("text") if isinstance(info, dict) else None
    reply = "" if text is None else f" Its reply: {text!r:.200}"
    return f"The first: {episode.error!s:.300}.{reply}"


class TrainingWarnings:
    """Warns during training: once for each kind of doubt, and for a policy's or a scorer's error.

    `name` is the env's name in a mix, which then begins each message.
    """

    def __init__(self, pool: Pool, *, grouped: bool, name: str | None) -> None:
        self._tasks = TaskOwner()
        self._pool, self._prefix = pool, f"{name}: " if name else ""
        self._tally = Tally()
        volatile = pool.context.settings.adapter.volatile
        self._finder = DoubtFinder(self._tally, volatile, grouped=grouped, training=True)
        self._warned: set[str] = set()
        self._may_check_sharing = not grouped  # a group's own replies reveal a shared env

    @property
    def doubts(self) -> list[Doubt]:
        return [Doubt(each, message=self._prefix + each.message) for each in self._finder.find()]

    def observe(self, job: Job, episode: Episode) -> None:
        self._finder.observe(job, episode, category := self._tally.count(episode))
        count, replies = self._tally.episodes, self._finder.replies
        newly_unequal = replies.unequal and "unequal_group" not in self._warned
        urgent = newly_unequal or (count == 1 and episode.cautions)
        if urgent or count % _MIN_TRAINING_EPISODES == 0:
            self._warn_of_doubts()
            if self._may_check_sharing and replies.numbers_drift:
                self._may_check_sharing = False
                self._tasks.spawn(self._check_sharing())
        if episode.outcome == "policy_error" or (category == "failed" and episode.score_errors):
            self._warn(failure_of(episode), f"{self._prefix}{why_failed(episode)}")

    async def aclose(self) -> None:
        """Cancel any check for a shared env, and give the warnings that are still due."""
        await self._tasks.aclose()
        self._warn_of_doubts()

    async def _check_sharing(self) -> None:
        await check_for_sharing(self._pool, self._finder.replies, self._pool.size)
        self._warn_of_doubts()

    def _warn_of_doubts(self) -> None:
        for each in self.doubts:
            self._warn(each.kind, each.message)

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"{kind}: {message}", stacklevel=1)
