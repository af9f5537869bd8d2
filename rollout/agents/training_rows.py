"""Turns an episode into rows for training, with the tokens that the model saw and wrote."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rollout_transports.errors import UsageError

from ..episodes.episode import Episode, Name, Turn
from ..episodes.rules import is_left_out, training_reward
from ..episodes.views import only_trained, view_of
from ..options import require_counts
from .prefix_tree import PrefixTree
from .token_model import END_TOKEN_REPLACED
from .turn import turns_of


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenRecord:
    """One row to train on: an episode, or a part of one, as a single sequence of tokens."""

    prompt_ids: list[int]
    """The prompt of the row's first turn."""
    completion_ids: list[int]
    """Everything after that prompt. `mask` and `logprobs` have a value for each."""
    mask: list[int]
    """1 on the model's tokens, unless they are stale or another leaf's. All 0 if it failed."""
    logprobs: list[float | None] | None
    """0.0 on the env's tokens, and `None` for a missing one. `None` if a turn had none."""
    reward: float | None
    """The whole episode's reward, or its player's. `None` if it must be left out of training."""
    policy_version: int | None
    """The oldest version of the weights that wrote one of its turns, stale ones aside."""
    clipped: bool
    """Whether `flatten` cut tokens off the end."""
    spans: list[tuple[int, int]] = field(default_factory=list)
    """Where each of its turns starts and ends in `completion_ids`."""
    rewards: list[float | None] = field(default_factory=list)
    """What the env paid for each of those turns. Under a harness that is not known."""
    advantages: list[float] | None = None
    """Each token's `Step.advantage`, and 0.0 where it is masked. `None` if the steps have none."""
    player: Name = None
    """Under `Players`, the player whose turns it holds."""


def training_rows(episode: Episode) -> list[TokenRecord]:
    """Return an episode's rows: one while a context only grows, and a new one where it changed.

    Each turn is trained on in exactly one row, even if several leaves of a tree share it. Failed
    tries and a forfeit's turn are included, and a row with only masked turns is not. Under
    `Players`, each trained player has its own rows. Raises `UsageError` if a turn has no tokens.
    """
    return [row.record(each) for each in trained_views(episode) for row in _rows(each)]


def trained_views(episode: Episode) -> list[Episode]:
    """Return each trained player's view of the episode, or without `Players` the episode alone."""
    return [view_of(episode, name) for name in episode.game.trained] if episode.game else [episode]


def turns_by_row(episode: Episode) -> list[list[Turn]]:
    """Return the turns of each of the episode's `training_rows`, in order."""
    return [row.turns for each in trained_views(episode) for row in _rows(each)]


def flatten(
    episode: Episode, *, episode_tokens: int | None = None, player: str | int | None = None
) -> TokenRecord:
    """Return an episode as one row, which ends on a model's token within `episode_tokens`.

    Each turn's prompt must begin with the previous turn's prompt and completion. Only a turn's
    closing token may differ, and is then masked. Raises `UsageError` if one does not, or if a turn
    has no tokens. Under `Players` the row is one `player`'s, who must be named if several are
    trained.
    """
    require_counts(episode_tokens=episode_tokens)
    if (player := only_trained(episode, "flatten") if player is None else player) is not None:
        episode = view_of(episode, player)
    row = _Row()
    for number, (turn, prompt, paid) in enumerate(_turns(episode), 1):
        if not row.is_prefix_of(prompt) and row.turns[-1].extra.get(END_TOKEN_REPLACED):
            row.drop_last_token()
        if not row.is_prefix_of(prompt) and turn.by_harness:
            raise UsageError(
                f"the agent's call {number} does not continue its call before, as with a side call "
                "or a rewritten history, so the episode is several rows; use training_rows, or a "
                "trainer that takes several rows"
            )
        if not row.is_prefix_of(prompt):
            raise UsageError(
                f"the prompt of turn {number} does not begin with the tokens of the turn before, "
                "so no one sequence holds what the model saw; use training_rows, or append to the "
                "earlier ids instead of tokenising the conversation again, as tokenizer= does"
            )
        row.add(turn, prompt, paid)
    return row.record(episode, episode_tokens)


class _Row:
    """A row that is being built, turn by turn."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self._start = 0  # where the first prompt ends
        self.tokens: list[int] = []
        self._logprobs: list[float | None] = []
        self._spans: list[tuple[int, int]] = []
        self._rewards: list[float | None] = []

    def is_prefix_of(self, prompt: list[int]) -> bool:
        return prompt[: len(self.tokens)] == self.tokens

    def add(self, turn: Turn, prompt: list[int], paid: float | None) -> None:
        assert turn.completion_ids is not None
        if not self.turns:
            self._start = len(prompt)
        scores = [0.0] * len(turn.completion_ids) if turn.logprobs is None else turn.logprobs
        self._logprobs += [0.0] * (len(prompt) - len(self.tokens))
        self._logprobs += [None if each is None else float(each) for each in scores]
        self.tokens = [*prompt, *map(int, turn.completion_ids)]
        self._spans.append((len(prompt) - self._start, len(self.tokens) - self._start))
        self.turns.append(turn)
        self._rewards.append(paid)

    def drop_last_token(self) -> None:
        del self.tokens[-1], self._logprobs[-1]
        self._spans[-1] = self._spans[-1][0], self._spans[-1][1] - 1

    def record(self, episode: Episode, most: int | None = None) -> TokenRecord:
        start, whole = self._start, len(self.tokens) - self._start
        most = whole if most is None else most
        spans = [
            (begin, min(end, most)) for begin, end in self._spans if begin < most or begin == end
        ]
        length = max((end for begin, end in spans if begin < end), default=0)
        spans = [each for each in spans if each[1] <= length]
        mask, advantages = [0] * length, [0.0] * length
        for turn, (begin, end) in (
            () if is_left_out(episode) else zip(self.turns, spans, strict=False)
        ):
            if _is_trained(turn, episode):
                mask[begin:end] = [1] * (end - begin)
                advantages[begin:end] = [advantage_of(turn, episode) or 0.0] * (end - begin)
        versions = (turn.policy_version for turn in self.turns if _is_trained(turn, episode))
        has_logprobs = all(turn.logprobs is not None for turn in self.turns)
        return TokenRecord(
            prompt_ids=self.tokens[:start],
            completion_ids=self.tokens[start : start + length],
            mask=mask,
            logprobs=self._logprobs[start : start + length] if has_logprobs else None,
            reward=training_reward(episode),
            policy_version=min((each for each in versions if each is not None), default=None),
            clipped=any(end > max(most, begin) for begin, end in self._spans),
            spans=spans,
            rewards=self._rewards[: len(spans)],
            advantages=None if episode.last_advantage is None else advantages,
            player=episode.player,
        )


def _rows(episode: Episode) -> list[_Row]:
    """Add each turn to the longest row that its prompt begins with, which makes the fewest."""
    rows, by_tokens = list[_Row](), PrefixTree[_Row]()
    for turn, prompt, paid in _turns(episode):
        if found := next(by_tokens.prefixes_of(prompt), None):
            row = found.pop()
        else:
            rows.append(row := _Row())
        row.add(turn, prompt, paid)
        by_tokens.add(row.tokens, row)
    return [row for row in rows if any(_is_trained(turn, episode) for turn in row.turns)]


def advantage_of(turn: Turn, episode: Episode) -> float | None:
    """Return the advantage of the first step that the turn led to."""
    steps = episode.steps
    return steps[turn.step].advantage if turn.step < len(steps) else episode.last_advantage


def _is_trained(turn: Turn, episode: Episode) -> bool:
    return not turn.stale and turn.step >= episode.trained_from


def _turns(episode: Episode) -> Iterator[tuple[Turn, list[int], float | None]]:
    """Yield each turn, with its prompt and the sum of the rewards of the steps that it made."""
    for number, (turn, played) in enumerate(turns_of(episode), 1):
        if turn.prompt_ids is None or turn.completion_ids is None:
            message = (
                f"turn {number} has no tokens; give a ModelPolicy or a Harness a tokenizer, or "
                "have your policy return Decision(action, prompt_ids=..., completion_ids=...)"
            )
            if episode.player is not None:
                message += (
                    f". If the player {episode.player} is a fixed opponent, name the others in "
                    "Players(train=[...])"
                )
            raise UsageError(message)
        count = len(turn.completion_ids)
        if turn.logprobs is not None and len(turn.logprobs) != count:
            raise UsageError(
                f"turn {number} has {count} completion ids and {len(turn.logprobs)} logprobs; "
                "give one each"
            )
        made = episode.steps[turn.step : turn.step + max(len(turn.tool_calls), 1)]
        is_paid = played and not turn.by_harness
        paid = [step.reward for step in made if is_paid and step.reward is not None]
        yield turn, list(map(int, turn.prompt_ids)), sum(paid) if paid else None
