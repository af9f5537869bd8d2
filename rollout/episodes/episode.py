"""Episodes, and the steps, decisions and turns that they are made of."""

import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from rollout_transports.messages import StepResult

from ..pool.shared_starts import StartGroup
from .files import EpisodeFiles
from .spending import Charges
from .timing import Clock

Outcome: TypeAlias = Literal["done", "truncated", "timeout", "env_error", "policy_error", "lost"]
Name: TypeAlias = Any
"""A player's name as `Players` was given it, which is text or an int."""


@dataclass(slots=True)
class Decision:
    """An `action` and how the model came to it. A policy may return one in place of an action.

    `prompt_ids` are the token ids of the turn's whole context, and `completion_ids` those that the
    model wrote. `logprobs` has one value for each completion id. `policy_version` is the version of
    the weights.
    """

    action: Any
    _: KW_ONLY
    prompt_ids: Sequence[int] | None = None
    completion_ids: Sequence[int] | None = None
    logprobs: Sequence[float | None] | None = None
    policy_version: int | None = None
    reward_if_refused: float | None = None
    """What to add to the score if the env refuses the action, which forfeits the episode."""
    info: dict[str, Any] = field(default_factory=dict)
    """Anything else worth keeping, such as the model's text."""
    player: Name = None
    """The name of the player who decided, under `Players`."""


@dataclass(slots=True, kw_only=True)
class Turn:
    """One reply of a model to the `messages` that it was sent.

    `text`, `reasoning`, `tool_calls` and `finish_reason` are as the model's server gave them.
    `step` is the number of steps before this turn. `prompt_ids`, `completion_ids`, `logprobs` and
    `policy_version` are as in `Decision`, with `None` for a logprob that is missing.
    """

    text: str = ""
    reasoning: Any = None
    tool_calls: Sequence[dict[str, Any]] = ()
    finish_reason: str | None = None
    usage: dict[str, int] | None = None
    """The `prompt` and `completion` tokens, and how many of them were `cached` and `reasoning`."""
    step: int = 0
    error: str | None = None
    """Why the reply could not be played as an action, if it could not."""
    tries_left: int = 0
    """How many more times the model may be asked at this step."""
    messages: Sequence[dict[str, Any]] = field(default=(), repr=False)
    prompt_ids: Sequence[int] | None = field(default=None, repr=False)
    completion_ids: Sequence[int] | None = None
    logprobs: Sequence[float | None] | None = None
    policy_version: int | None = None
    by_harness: bool = False
    """Whether a harness's agent asked for it. Any number of such turns may come before a step."""
    tools: Sequence[dict[str, Any]] = field(default=(), repr=False)
    """The tools that a harness's agent offered in this request."""
    stale: bool = False
    """Whether its weights are too old for it to be trained on, so that its tokens are masked."""
    extra: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """Data that the server or the sampler needs back with this turn. It is not stored."""


class EndEpisode(Exception):
    """Raised by a policy to end its episode as truncated, as when its token budget is spent.

    Args:
        reason: The text of the episode's `error`.
        decision: The model's last turn, to be kept although no action is sent.
        reward: What to add to the steps' rewards, so that giving up can be scored.
    """

    __module__ = "rollout"

    def __init__(
        self, reason: str = "", decision: Decision | None = None, reward: float | None = None
    ) -> None:
        super().__init__(reason)
        self.decision = decision
        self.reward = reward


class Answered(EndEpisode):
    """Raised when a model with tools gives its final answer, which ends the episode as done.

    Under `Players` it is a forfeit, and only then is its `reward` added.
    """

    def __init__(
        self, answer: str = "", decision: Decision | None = None, reward: float | None = None
    ) -> None:
        super().__init__(answer, decision, reward)
        self.answer = answer


@dataclass(slots=True)
class Step:
    """One `action`, the env's reply to it, and the `Decision` if the policy returned one."""

    action: Any
    observation: Any
    reward: float | None
    done: bool
    metadata: dict[str, Any] = field(default_factory=dict)
    decision: Decision | None = None
    truncated: bool = False
    """Whether it is `done` because the env cut the episode short, as at a time limit."""
    advantage: float | None = field(default=None, compare=False)
    """How much better the leaves below it scored than those below the fork before it.

    It is set when the episode's group ends, and stays `None` for an episode that is left out.
    """

    @property
    def player(self) -> Name:
        """The name of the player who acted, under `Players`."""
        return self.decision.player if self.decision else None


@dataclass(slots=True)
class Judged:
    """The tokens and dollars that judges used for one score. An unknown `cost` is `None`."""

    usage: dict[str, int] = field(default_factory=dict)
    cost: float | None = 0.0


@dataclass(slots=True)
class Costs:
    """The parts of an episode's `cost`."""

    model: float | None = 0.0
    """The dollars of the policy's own requests, or `None` if that is not known."""
    judges: dict[str, Judged] = field(default_factory=dict)
    """What the judges used, under the name of each metric or `"reward"`."""
    charges: Charges | None = None
    """Where its job counts its spending, while it is being played and scored."""


@dataclass(frozen=True, slots=True)
class Game:
    """What `Players` was told of an env, which is needed to score its episodes and to train."""

    trained: tuple[Name, ...]
    """The players that give training rows. The first one's score is the episode's `reward`."""
    order: tuple[str, ...] = ()
    """The seats in the order of a list of rewards, or none if that is not known."""
    paid_to: str | None = None
    zero_sum: bool = False


class _Internals:
    """Attributes that are not fields, so that `dataclasses.asdict` does not copy them."""

    if not TYPE_CHECKING:  # mypy overlooks the slots that a dataclass inherits
        __slots__ = (
            "__weakref__",
            "clock",
            "costs",
            "missed_files",
            "on_end",
            "on_refusal",
            "views",
            "written",
        )
    on_end: Callable[[Outcome | None], Awaitable[Outcome | None]] | None
    """Set by a policy that has work of its own in flight. The loop awaits it when play ends.

    It is given the outcome and returns the final one, or is given `None` if play broke off.
    """
    on_refusal: Callable[[Exception], bool] | None
    """Set by a policy that may try again after a refused action. It returns whether it will."""
    views: Any
    """Under `Players`, the players' `Views`, for as long as the episode is in play."""
    written: EpisodeFiles | None
    missed_files: bool
    """Whether `files` was read and was `None`."""
    clock: Clock
    costs: Costs


@dataclass(slots=True)
class Episode(_Internals):
    """One attempt at a `task`: the reset's reply (`first`), then the `steps`.

    `task_index` and `sample` number the task and this episode of it. `outcome` is `None` during
    play. `reward` is `None` if there is no score, and `error` says why the episode ended early.
    `attempts` is above 1 if the episode was lost and started again.
    """

    task: dict[str, Any]
    task_index: int = 0
    sample: int = 0
    attempts: int = 1
    first: StepResult | None = None
    steps: list[Step] = field(default_factory=list)
    outcome: Outcome | None = None
    reward: float | None = None
    error: Exception | None = None
    last_decision: Decision | None = None
    """A last decision with no step, because its action failed or the policy ended the episode."""
    seconds: float = 0.0
    """The time from the reset to the end, without the wait for a session."""
    _: KW_ONLY
    meta: dict[str, Any] = field(default_factory=dict)
    """The task's columns that were kept from the env."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    """The value of each metric, or `None` where it has none."""
    score_errors: dict[str, str] = field(default_factory=dict)
    """Why a metric, or the `"reward"`, could not be scored."""
    bonus: float | None = None
    """What a forfeit or an `EndEpisode` added to the score."""
    readings: dict[str, Any] = field(default_factory=dict)
    """The `"state"` and the URL paths that were read from the env at the end, for the scores."""
    cautions: dict[str, str] = field(default_factory=dict)
    """Warnings that the server may not have read the reset or the actions as they were meant."""
    turns: list[Turn] = field(default_factory=list)
    """Every reply of the model in order, including those that could not be played."""
    answer: str | None = None
    """The final answer that a model with tools gave in place of another call."""
    usage: dict[str, int] = field(default_factory=dict)
    """The tokens of all requests, including earlier attempts, as in `Turn.usage`."""
    tools: Sequence[dict[str, Any]] = field(default=(), repr=False)
    """The tools that the model was offered, in OpenAI's format."""
    env: str | None = None
    """The env's name in a `Mix`."""
    redrawn: bool = False
    """Whether the episode or one of its turns is a second try, which can bias a mean."""
    judge_usage: dict[str, int] = field(default_factory=dict)
    """The tokens of the judges that scored it, as in `usage`."""
    reasons: dict[str, str] = field(default_factory=dict)
    """What each judge wrote, under the name of its metric or `"reward"`."""
    requests: dict[str, int] = field(default_factory=dict)
    """How many requests to the model were `sent`, `retried` and `rate_limited`, in all attempts."""
    cost: float | None = None
    """The dollars that its model and its judges cost, or `None` if that is not known."""
    timing: dict[str, float] = field(default_factory=dict, compare=False)
    """The seconds that it spent in the `model`, the `env`, `scoring` and `waiting`."""
    branched_from: tuple[int, int] | None = None
    """In a tree, the sample that it forked from, and the number of steps that they share."""
    weight: float = 1.0
    """How many of its group's episodes it stands for in a mean. It is 1 outside a tree."""
    trained_from: int = 0
    """The steps before this one are trained on in another leaf, so its own rows mask them."""
    last_advantage: float | None = field(default=None, compare=False)
    """The `Step.advantage` of a last turn that made no step, such as a forfeit."""
    rewards: dict[Name, float | None] = field(default_factory=dict)
    """Under `Players`, each player's score by name."""
    seats: dict[Name, str] = field(default_factory=dict)
    """Under `Players`, the seat that each player had: the env's name for it, as text."""
    game: Game | None = field(default=None, repr=False)
    """Under `Players`, who is trained and whose the rewards are. A player's view has none."""
    player: Name = None
    """In one player's view of an episode, that player's name. It is not stored."""
    wire: dict[str, str] = field(default_factory=dict, compare=False, init=False, repr=False)
    """The format in which the server's replies were read. It is stored once for the cell."""
    steps_cost: bool = field(default=False, compare=False, init=False, repr=False)
    """Whether the job had seen a negative reward when this was scored. It is not stored."""
    reward_in_group: float | None = field(default=None, compare=False, init=False, repr=False)
    """The reward to train on, if the rest of the group changed it. It is not stored."""
    rewards_in_group: dict[Name, float] = field(
        default_factory=dict, compare=False, init=False, repr=False
    )
    """The same for each player under `Players`. It is not stored."""
    replay: Literal["same", "other_start", "differed"] | None = field(
        default=None, compare=False, init=False, repr=False
    )
    """How the replay of its job's `prefix` went, if there was one. It is not stored."""
    reused_socket: bool | None = field(default=None, compare=False, init=False)
    """Whether the session's connection had served an earlier episode. It is not stored."""

    def __post_init__(self) -> None:
        self.written, self.missed_files, self.on_end, self.on_refusal = None, False, None, None
        self.clock, self.views = Clock(), None
        # `dataclasses.replace` gives the totals without their parts.
        self.costs = Costs(None if self.requests or self.judge_usage else 0.0)

    @property
    def observation(self) -> Any:
        """The latest observation."""
        latest = self.steps[-1] if self.steps else self.first
        return None if latest is None else latest.observation

    @property
    def files(self) -> Path | None:
        """A folder with what the episode wrote, which lasts as long as this object.

        It is `None` until the episode ends, if the env is not on rollout's host, or if the files
        are not known in full. A score that asks for them is then unknown.
        """
        folder = self.written.folder() if self.written else None
        self.missed_files |= folder is None
        return folder


def shared_steps(episode: Episode) -> int:
    """Return how many of the episode's first steps were played by the leaf that it forked from."""
    return episode.branched_from[1] if episode.branched_from else 0


def up_to(episode: Episode, step: int) -> Episode:
    """Return a copy of the episode as it was after so many steps, with no costs and no outcome."""
    so_far = Episode(episode.task, episode.task_index, episode.sample, meta=episode.meta)
    continue_from(episode, so_far, step)
    return so_far


def continue_from(source: Episode, episode: Episode, step: int | None = None) -> None:
    """Give a new episode the first steps of `source`, by default all, and the turns behind them."""
    steps = episode.steps = [replace(each, advantage=None) for each in source.steps[:step]]
    episode.turns = [each for each in source.turns if each.step < len(steps)]
    episode.first, episode.tools, episode.seats = source.first, source.tools, dict(source.seats)
    episode.game = source.game
    episode.redrawn |= source.redrawn
    # A policy may change the observation that it is given.
    if steps:
        steps[-1].observation = copy.deepcopy(steps[-1].observation)
    else:
        episode.first = copy.deepcopy(source.first)


def add_up_cost(episode: Episode, if_unused: float | None = None) -> None:
    """Set `cost` and `judge_usage` from their parts. `if_unused` is for one that asked no model."""
    costs = episode.costs
    parts = [each.cost for each in costs.judges.values()]
    if episode.requests:
        parts.append(costs.model)
    elif costs.model is None or episode.usage or _has_own_turns(episode):
        parts.append(None)  # a model that we did not call
    if not parts:
        episode.cost = if_unused
    else:
        episode.cost = None if None in parts else sum(filter(None, parts), 0.0)
    episode.judge_usage = {}
    for each in costs.judges.values():
        add_counts(episode.judge_usage, each.usage)


def own_decisions(episode: Episode) -> list[Decision | None]:
    """Return the decisions that were made for this episode, without those that it shares."""
    own = episode.steps[shared_steps(episode) :]
    return [*(step.decision for step in own), episode.last_decision]


def _has_own_turns(episode: Episode) -> bool:
    if episode.turns and episode.turns[-1].step >= shared_steps(episode):
        return True
    decisions = own_decisions(episode)
    return any(it and isinstance(it.info, dict) and it.info.get("usage") for it in decisions)


def carry_over(earlier: Episode, episode: Episode) -> None:
    """Give an episode the time, requests, tokens and cost of the attempt before it."""
    for name in ("clock", "costs", "cost", "requests", "usage", "judge_usage"):
        setattr(episode, name, getattr(earlier, name))


def add_counts(total: dict[str, Any], more: Mapping[str, float]) -> None:
    """Add each of the counts in `more` to the one with its name in `total`."""
    for name, count in more.items():
        total[name] = total.get(name, 0) + count


@dataclass(frozen=True, slots=True)
class Job:
    """One episode that is to be played."""

    task: Mapping[str, Any]
    task_index: int = 0
    sample: int = 0
    meta: Mapping[str, Any] = field(default_factory=dict)
    start_group: StartGroup | None = None
    """The group of jobs that share one reset or one tree, if this is one of them."""
    deal: int | None = None
    """The reset's number for a hosted env that counts its resets, if it is not `task_index`."""
    is_evaluation: bool = False
    """Whether a trainer plays it to evaluate. Such resets are numbered apart from training's."""
    prefix: Episode | None = None
    """Stored steps to replay and check, so that the policy goes on from their end."""
    needs_prefix: bool = False
    """Whether the episode is lost if its `prefix` cannot be replayed. Else it starts again."""

    @property
    def deal_number(self) -> int:
        return self.task_index if self.deal is None else self.deal


Observer: TypeAlias = Callable[[Job, Episode], None]
"""A callback for each finished episode. It is not async, so cancellation cannot skip one."""

Policy: TypeAlias = Callable[[Episode], Any]
"""A function that returns an action or a `Decision`. A plain function runs on a worker thread."""


def produced_decision(turn: Turn, decision: Decision | None) -> bool:
    """Return whether the decision was made from this turn. A wrapping policy may discard turns."""
    info = decision.info if decision and isinstance(decision.info, dict) else {}
    return (
        decision is not None
        and info.get("text") is turn.text
        and (info.get("tool_calls") or None) is (turn.tool_calls or None)
        and info.get("usage") is (turn.usage or None)
        and decision.completion_ids is turn.completion_ids
    )


def decision_at(episode: Episode, step: int) -> Decision | None:
    """Return the decision of the step with this index, or `last_decision` after the last step."""
    return episode.steps[step].decision if step < len(episode.steps) else episode.last_decision
