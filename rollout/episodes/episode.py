"""What a policy is given, what it returns, and what comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from rollout_transports.messages import StepResult

from ..pool.twins import Twins
from .files import Written

Outcome: TypeAlias = Literal["done", "truncated", "timeout", "env_error", "policy_error", "lost"]


@dataclass(slots=True)
class Decision:
    """An `action` with how the model came to it, which a policy may return in place of the action.

    `prompt_ids` is the whole context of the turn, `completion_ids` what the model wrote,
    `logprobs` has one value for each of those, and `policy_version` numbers the weights.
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


@dataclass(slots=True, kw_only=True)
class Turn:
    """One reply of a model, to the `messages` that it was sent.

    `step` is how many steps came before it. `prompt_ids` is its whole context, `completion_ids`
    what it wrote, and `logprobs` has a value for each of those, or `None` where one is missing.
    """

    text: str = ""
    reasoning: Any = None
    tool_calls: Sequence[dict[str, Any]] = ()
    finish_reason: str | None = None
    usage: dict[str, int] | None = None
    """The counts of `prompt` and `completion` tokens."""
    step: int = 0
    error: str | None = None
    """Why it made no step."""
    tries_left: int = 0
    """How often the model may still be asked again at this step."""
    messages: Sequence[dict[str, Any]] = field(default=(), repr=False)
    prompt_ids: Sequence[int] | None = field(default=None, repr=False)
    completion_ids: Sequence[int] | None = None
    logprobs: Sequence[float | None] | None = None
    policy_version: int | None = None
    extra: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """What its server or sampler wants back with it. It is not stored."""


class EndEpisode(Exception):
    """Raised by a policy to stop here, as when its token budget is spent. The outcome is truncated.

    `decision` is a last turn of the model's that is to be kept although nothing is sent.
    `reward` is added to the steps' rewards, so that giving up can be scored.
    """

    __module__ = "rollout"

    def __init__(
        self, reason: str = "", decision: Decision | None = None, reward: float | None = None
    ) -> None:
        super().__init__(reason)
        self.decision = decision
        self.reward = reward


class Answered(EndEpisode):
    """A model with tools has given its answer, which is a normal end."""

    def __init__(self, answer: str = "", decision: Decision | None = None) -> None:
        super().__init__(answer, decision)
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


class _HoldsFiles:
    """Slots that are no fields, so that `dataclasses.asdict` does not copy an episode's files."""

    if not TYPE_CHECKING:  # mypy overlooks the slots that a dataclass inherits
        __slots__ = ("missed_files", "written")
    written: Written | None
    missed_files: bool
    """Whether `files` was asked for, and was `None`."""

    def __post_init__(self) -> None:
        self.written, self.missed_files = None, False


@dataclass(slots=True)
class Episode(_HoldsFiles):
    """One attempt at a `task`: the reset's reply (`first`), then the `steps`.

    `outcome` is `None` while it is being played. `reward` is `None` if it has no score, and `error`
    says why it ended early. `attempts` is above 1 if it was lost and started again.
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
    """A final decision that made no step: its action failed, or the policy ended the episode."""
    seconds: float = 0.0
    """From the reset to the end, not counting the wait for a session."""
    _: KW_ONLY
    meta: dict[str, Any] = field(default_factory=dict)
    """The task's columns that were kept from the env."""
    metrics: dict[str, float | None] = field(default_factory=dict)
    score_errors: dict[str, str] = field(default_factory=dict)
    """Why a metric, or the `"reward"`, could not be scored."""
    bonus: float | None = None
    """What a forfeit or an `EndEpisode` added to the score."""
    readings: dict[str, Any] = field(default_factory=dict)
    """The `"state"` and the URLs that were read at its end, for the scores."""
    cautions: dict[str, str] = field(default_factory=dict)
    """Why the server may not have read its reset or its actions as they were meant."""
    turns: list[Turn] = field(default_factory=list)
    """Every reply of a model's, in order, with those that made no step."""
    answer: str | None = None
    """What a model with tools ended on, in place of another call."""
    usage: dict[str, int] = field(default_factory=dict)
    """The `prompt` and `completion` tokens of all its requests, in earlier attempts too."""
    tools: Sequence[dict[str, Any]] = field(default=(), repr=False)
    """Those that a model was offered beside its messages, in OpenAI's form."""
    env: str | None = None
    """Its env's name in a `Mix`."""
    redrawn: bool = False
    """Whether it, or one of its turns, is a second try. Those favour the short and the lucky."""
    wire: dict[str, str] = field(default_factory=dict, compare=False, init=False, repr=False)
    """The shape in which its server was read. It is stored once for the whole cell."""
    steps_cost: bool = field(default=False, compare=False, init=False, repr=False)
    """Whether its job had seen a negative reward by the time it was scored. It is not stored."""
    reward_in_group: float | None = field(default=None, compare=False, init=False, repr=False)
    """What it is trained on, once the rest of its group has ended. It is not stored."""
    reused_socket: bool | None = field(default=None, compare=False, init=False)
    """Whether its env had served an earlier lease. It is not stored."""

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


@dataclass(frozen=True, slots=True)
class Job:
    """One episode that is to be played."""

    task: Mapping[str, Any]
    task_index: int = 0
    sample: int = 0
    meta: Mapping[str, Any] = field(default_factory=dict)
    twins: Twins | None = None
    """The jobs that it is to start alike with, as forks of one reset."""
    deal: int | None = None
    """Its number for a hosted env that counts its resets, where that is not `task_index`."""
    is_evaluation: bool = False
    """Whether a trainer plays it to evaluate, so that it is numbered apart from the training."""

    @property
    def deal_number(self) -> int:
        return self.task_index if self.deal is None else self.deal


Observer: TypeAlias = Callable[[Job, Episode], None]
"""Is told of each finished episode. It never awaits, so no cancellation comes between two."""

Policy: TypeAlias = Callable[[Episode], Any]
"""Returns an action or a `Decision`. A plain function runs on a worker thread."""


def is_behind(turn: Turn, decision: Decision | None) -> bool:
    """Whether the decision came of this very turn. A policy that wraps a model may drop some."""
    info = decision.info if decision and isinstance(decision.info, dict) else {}
    return (
        decision is not None
        and info.get("text") is turn.text
        and (info.get("tool_calls") or None) is (turn.tool_calls or None)
        and info.get("usage") is (turn.usage or None)
        and decision.completion_ids is turn.completion_ids
    )


def decision_at(episode: Episode, step: int) -> Decision | None:
    return episode.steps[step].decision if step < len(episode.steps) else episode.last_decision
