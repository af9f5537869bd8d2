"""The run directory's format 1. Unknown fields are ignored, and no field may change its meaning."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import BaseModel, Field, FiniteFloat, field_validator, model_serializer
from typing_extensions import TypedDict

from ..episodes.episode import Outcome
from ..episodes.files import StoredFiles
from ..episodes.reply_comparison import ExtraResets
from ..episodes.rules import REWARD
from ..options.play import DEFAULT_MAX_STEPS

FORMAT = 1
RULES = 2
PROMPT_VERSION = 2
"""The version of the rules for unknown episodes. See `Row.rules`."""
MANIFEST = "run.json"
EPISODES = "episodes.jsonl"
RETRIED = "retried.jsonl"
SPENT = "spent.json"
LOCK = ".lock"

REWARD_RULE = ("score", "missing_reward")
"""The settings of a cell that make its rewards. Without them, the rule is the plain sum."""

Kind = Literal["run", "sweep", "training"]
Count = Annotated[int, Field(ge=0, lt=2**63)]


class Cell(BaseModel, strict=True):
    """One policy on one env, at one point of the parameter grid."""

    id: str
    env: str
    policy: str
    params: dict[str, Any] = {}
    episodes: Count
    """The number of episodes that are planned. It is 0 in training."""
    tasks: Count = 0
    samples: Count = 1
    tasks_sha256: str = ""
    seeds_added: bool = False
    """Whether a task that has no seed is given one, so that its samples are one problem."""
    settings: dict[str, Any] = {}
    """Everything else that decides the results, and so must not change when the run resumes."""
    readings: list[str] = []
    """What was read from the env as each episode ended."""
    volatile: list[str] = []
    """The fields of a reply that are not compared."""
    retried_from: Count = 0
    """The size of `retried.jsonl` when the cell was last begun with no stored row."""
    wire: dict[str, str] = {}
    """The transport and the shape that were learned at first contact, as `--wire` states them."""
    sources: dict[str, str] = {}
    """A digest of each file and value of the user's own that decides the results."""
    reads_shapes: bool = False
    """Whether the run was begun with the HTTP transport. The oldest directories lack it."""
    keeps_turns: bool = False
    """Whether a model's turns are stored. The oldest directories had other rules for models."""
    prompt_version: int = 1
    """The wording of the agent's own messages. Version 2 reworded the request for a second try."""
    private_episodes: bool | None = None
    """Whether the run hosts its env. `None` if its release did not keep episodes apart."""
    shared_state: str | None = None
    """The message of that doubt, which depends on sockets and so cannot be found in the rows."""
    trial: ExtraResets = ExtraResets()
    """What the extra resets at the end of the run showed."""
    limited_by: str | None = None
    """What limited the speed of the latest command that played it, in words."""

    @property
    def reward_rule(self) -> str:
        """A text that is the same for any two cells whose rewards are computed in the same way."""
        return repr([self.settings.get(key) for key in REWARD_RULE])


class Manifest(BaseModel, strict=True):
    """The contents of `run.json`."""

    format: int = FORMAT
    kind: Kind
    cells: list[Cell]
    version: str = ""
    """The version of rollout that began the run."""
    started: str = ""

    @field_validator("cells")
    @classmethod
    def _distinct(cls, cells: list[Cell]) -> list[Cell]:
        if len({cell.id for cell in cells}) < len(cells):
            raise ValueError("two cells have the same id")
        return cells


class Tokens(BaseModel, strict=True):
    """The tokens that a model read and wrote. The last two are among the first two."""

    prompt: Count = 0
    completion: Count = 0
    cached: Count | None = None
    reasoning: Count | None = None

    @model_serializer
    def counts(self) -> dict[str, int]:
        return {name: count for name, count in vars(self).items() if count is not None}


class JudgeUse(BaseModel, strict=True):
    """What the judges of one score used. The `cost` is `None` if it is not known."""

    tokens: Tokens
    cost: FiniteFloat | None = None


class StoredGame(TypedDict):
    """A `Game`: which players are trained, and whose the env's rewards are."""

    trained: Annotated[list[str], Field(min_length=1)]
    order: list[str]
    paid_to: str | None
    zero_sum: bool
    numbered: NotRequired[bool]
    """Whether the players' names, which the row holds as text, are ints."""


class Row(BaseModel, strict=True):
    """One finished episode. `first`, `steps` and `last_decision` are plain JSON."""

    cell: str
    task_index: Count
    task: dict[str, Any]
    sample: Count
    outcome: Outcome
    reward: FiniteFloat | None
    attempts: Count = 1
    seconds: FiniteFloat = 0.0
    error: str | None = None
    first: dict[str, Any] | None = None
    steps: list[dict[str, Any]] = []
    last_decision: dict[str, Any] | None = None
    tokens: Tokens | None = None
    meta: dict[str, Any] = {}
    metrics: dict[str, FiniteFloat | None] = {}
    score_errors: dict[str, str] = {}
    readings: dict[str, Any] = {}
    bonus: FiniteFloat | None = None
    cautions: dict[str, str] = {}
    redrawn: bool | None = None
    rules: int | None = None
    """`RULES`, on a row that `migration` would otherwise take for an older one."""
    answer: str | None = None
    turns: list[dict[str, Any]] = []
    messages: list[dict[str, Any]] = []
    tools: list[dict[str, Any]] = []
    files: StoredFiles | None = None
    policy_version: int | None = None
    """In training, the oldest version of the policy that played in this episode."""
    deal: Count | None = None
    """In training, the number that the reset was sent with. Elsewhere that is `task_index`."""
    timing: dict[str, FiniteFloat] = {}
    """Every row has it, except those of older releases."""
    requests: dict[str, Count] = {}
    cost: FiniteFloat | None = None
    model_cost: FiniteFloat | None = None
    """The part of the cost that is not the judges', if there are judges and it is known."""
    judges: dict[str, JudgeUse] = {}
    reasons: dict[str, str] = {}
    branched_from: Annotated[tuple[Count, Count], Field(strict=False)] | None = None
    weight: Annotated[FiniteFloat, Field(ge=0)] | None = None
    """It is left out if it is 1."""
    trained_from: Count | None = None
    last_advantage: FiniteFloat | None = None
    rewards: dict[str, FiniteFloat | None] = {}
    seats: dict[str, str] = {}
    game: StoredGame | None = None
    resumable: Literal["plain", "typed"] | None = None
    """On a failed episode whose policy can go on from its steps: the form of its actions."""
    non_finite: str | None = None
    """For each "NaN" and "Infinity" that a scorer can read, 1 if it is a number and 0 if text."""

    def model_post_init(self, context: Any) -> None:
        if self.attempts > 1 or self.bonus == 0 or len(self.steps) == DEFAULT_MAX_STEPS:
            self.rules = RULES

    @property
    def whole_task(self) -> dict[str, Any]:
        """The task with its `meta` columns."""
        return self.task | self.meta

    @property
    def own_error(self) -> str | None:
        """The error that ended the episode, and not that of its scorer."""
        return None if self.error == self.score_errors.get(REWARD) else self.error


ALWAYS_STORED = ("task", "reward", "error", "first", "steps", "tokens")
"""The fields that every line has. The others are left out if they are `None` or empty."""
