"""Reasons to distrust a mean, found in the episodes that it was taken over."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from rollout_transports.concurrency import TaskOwner
from rollout_transports.redaction import redacted_text

from ..pool.pool import Pool
from . import replies
from .episode import Episode, Job
from .figures import MAX_UNKNOWN
from .replies import Replies
from .rules import ABSENT, FINISHED, failure_of, has_failed, is_forfeit, never_began, why_failed
from .trial import look_for_sharing

KINDS = (
    *replies.KINDS,
    *("forfeits", "failures", "restarts", "unrewarded", "no_steps"),
    *("ignored_argument", "withheld_secret"),
)
_UNEQUAL = "unequal_group"
_MOST_CAUTIONS = 20
_SOME = 0.05
_MANY = 0.2
_FEWEST_FORFEITS = 3  # to say that they outscore the rest
_FEWEST_IN_TRAINING = 20  # episodes, before a share is worth a warning


class Doubt(dict[str, str]):
    """A reason to distrust a score. It is a dict, so it is JSON as it stands."""

    @property
    def kind(self) -> str:
        """A name that programs can test, such as `"forfeits"`."""
        return self["kind"]

    @property
    def message(self) -> str:
        """The counts, and the setting that fixes it."""
        return self["message"]


class Doubts:
    """Observes the episodes of one policy on one env, in bounded memory."""

    def __init__(self, volatile: Collection[str], *, grouped: bool, training: bool = False) -> None:
        self.replies = Replies(volatile)
        self.counts: Counter[str] = Counter()
        self._grouped = grouped
        self._training = training
        self._few = _SOME if training else MAX_UNKNOWN
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._failures: Counter[str] = Counter()
        self._metrics: dict[str, object] = {}
        self._score_errors: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._cautions: dict[str, str] = {}

    def observe(self, job: Job, episode: Episode) -> None:
        counts, reward = self.counts, episode.reward
        counts["episodes"] += 1
        counts["restarts"] += episode.redrawn
        if episode.outcome in FINISHED and episode.first is not None:
            counts["finished"] += 1
            self.replies.add(job, episode, grouped=self._grouped)
        elif episode.first is not None:
            self.replies.add_start(job, episode)
        for key, message in episode.cautions.items():
            if len(self._cautions) < _MOST_CAUTIONS:
                self._cautions.setdefault(key, message)
            if key in self._cautions:
                counts[key] += 1
        if has_failed(episode):
            kind = "failures"
            self._failures[failure_of(episode)] += 1
            self._examples.setdefault(kind, why_failed(episode) or "")
        elif never_began(episode):
            kind = "no_steps"
        elif is_forfeit(episode):
            kind = "forfeits"
            self._examples.setdefault(kind, _said(episode))
        else:
            kind = "unrewarded" if reward is None else "played"
        counts[kind] += 1
        self._metrics |= episode.metrics
        for name, why in episode.score_errors.items():
            self._score_errors[name] += 1
            self._examples.setdefault(f"of {name}", why)
        if reward is not None:
            self._totals[kind] += reward

    def found(self, others: Iterable["Doubts"] = ()) -> list[Doubt]:
        """`others` played the same tasks, and may have shown a difference between them."""
        found = self.replies.doubts(each.replies for each in others)
        for kind in dict.fromkeys(key.partition(" ")[0] for key in self._cautions):
            found[kind] = found.get(kind) or self._cautioned(kind)
        if self.counts["episodes"] >= (_FEWEST_IN_TRAINING if self._training else 1):
            found |= {
                "forfeits": self._forfeits(),
                "failures": self._failed() or self._failed_metric(),
                "restarts": self._restarts(),
                "unrewarded": self._never_found() or self._never_paid(),
                "no_steps": self._no_steps(),
            }
        return [Doubt(kind=k, message=redacted_text(text)) for k, text in found.items() if text]

    def _share(self, kind: str) -> float:
        return self.counts[kind] / (self.counts["episodes"] or 1)

    def _of_all(self, kind: str) -> str:
        return f"{self.counts[kind]:,} of {self.counts['episodes']:,} episodes"

    def _cautioned(self, kind: str) -> str | None:
        """One stray action among many is the policy's own slip."""
        keys = [key for key in self._cautions if key.partition(" ")[0] == kind]
        said = [
            f"in {self._of_all(key)}, {self._cautions[key]}"
            for key in keys
            if not key.endswith(" of the action") or self._share(key) > 0.5
        ]
        return ". And ".join(said[:3]) or None

    def _forfeits(self) -> str | None:
        forfeits, played, totals = self.counts["forfeits"], self.counts["played"], self._totals
        ours, theirs = totals["forfeits"] / (forfeits or 1), totals["played"] / (played or 1)
        outscore = min(forfeits, played) >= _FEWEST_FORFEITS and ours > theirs
        if not outscore and self._share("forfeits") < _MANY:
            return None
        more = f", and score {ours:.3g} where those played score {theirs:.3g}" * outscore
        return (
            f"{self._of_all('forfeits')} ended with no valid action{more}. Fix the prompt, or "
            "price it with --forfeit-reward (forfeit_reward=). " + self._examples["forfeits"]
        )

    def _failed(self) -> str | None:
        if self._share("failures") <= self._few:
            return None
        kinds = ", ".join(f"{count:,} {name}" for name, count in self._failures.most_common())
        fix = ""  # in an evaluation, the message about unknown episodes has it
        if self._training and self._failures.keys() & {"env_error", "timeout"}:
            fix = " If the actions cause that, price it with penalty=."
        return (
            f"{self._of_all('failures')} have no score ({kinds}).{fix} "
            f"The first: {self._examples['failures'][:300]}"
        )

    def _failed_metric(self) -> str | None:
        for name in self._metrics:
            count, episodes = self._score_errors[name], self.counts["episodes"]
            if count > self._few * episodes:
                return (
                    f"the metric {name} failed on {count:,} of {episodes:,} episodes, and its mean "
                    "leaves them out. Fix it, and use `rollout rescore`"
                )
        return None

    def _restarts(self) -> str | None:
        if self._share("restarts") <= self._few:
            return None
        fix = ". If links are dropping, host the env, or make it honour its seed"
        return (
            f"{self._of_all('restarts')} were second tries, which favour the short and the lucky"
            + fix * self._training
        )

    def _never_paid(self) -> str | None:
        """An evaluation has no mean then, but a trainer would go on with rewards of 0."""
        if not (self._training and self.counts["unrewarded"] and not self.counts["played"]):
            return None
        return (
            f"{self._of_all('unrewarded')} finished with no reward, and none with one. If the env "
            "keeps its score in a field, name that with score="
        )

    def _never_found(self) -> str | None:
        for name, count in self._score_errors.items():
            if name.endswith(ABSENT) and count == self.counts["finished"]:
                return (
                    f"the field of the {name.removesuffix(ABSENT)} score was in none of the "
                    f"{count:,} episodes, all truncated ({self._examples[f'of {name}']}). "
                    "Check its path, or raise --max-steps"
                )
        return None

    def _no_steps(self) -> str | None:
        if self._share("no_steps") < _SOME:
            return None
        return (
            f"{self._of_all('no_steps')} were done at the reset, so the policy never played. Read "
            "the first observation for the env's reason, such as a missing key, and check --reset"
        )


def _said(episode: Episode) -> str:
    info = episode.last_decision and episode.last_decision.info
    text = info.get("text") if isinstance(info, dict) else None
    reply = "" if text is None else f" Its reply: {text!r:.200}"
    return f"The first: {episode.error!s:.300}.{reply}"


class Warner:
    """In training, each kind of doubt is one warning, and so is the first error of a policy."""

    def __init__(self, pool: Pool, *, grouped: bool, name: str | None) -> None:
        self._tasks = TaskOwner()
        self._pool, self._of = pool, f"{name}: " if name else ""
        volatile = pool.context.settings.adapter.volatile
        self._doubts = Doubts(volatile, grouped=grouped, training=True)
        self._warned: set[str] = set()
        self._needs_trial = not grouped  # groups show a shared env themselves

    @property
    def doubts(self) -> list[Doubt]:
        return [Doubt(each, message=self._of + each.message) for each in self._doubts.found()]

    def observe(self, job: Job, episode: Episode) -> None:
        self._doubts.observe(job, episode)
        count, replies = self._doubts.counts["episodes"], self._doubts.replies
        early = (replies.unequal and _UNEQUAL not in self._warned) or (
            count == 1 and episode.cautions
        )
        if count % _FEWEST_IN_TRAINING == 0 or early:
            self._warn_of_doubts()
            if self._needs_trial and replies.numbers_drift:
                self._needs_trial = False
                self._tasks.spawn(self._try_sharing())
        if episode.outcome == "policy_error" or (has_failed(episode) and episode.score_errors):
            self._warn(failure_of(episode), f"{self._of}{why_failed(episode)}")

    async def aclose(self) -> None:
        """End its trial, and warn of what a short job has shown."""
        await self._tasks.aclose()
        self._warn_of_doubts()

    async def _try_sharing(self) -> None:
        await look_for_sharing(self._pool, self._doubts.replies, self._pool.size)
        self._warn_of_doubts()

    def _warn_of_doubts(self) -> None:
        for each in self.doubts:
            self._warn(each.kind, each.message)

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(f"{kind}: {message}", stacklevel=1)
