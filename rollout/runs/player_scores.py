"""The results of a game's players, in all their seats and in each."""

from collections.abc import Hashable
from dataclasses import dataclass

from ..episodes.episode import Episode, Job
from ..episodes.figures import Mean, Number, Range, SeenScores
from ..episodes.player_results import RESULTS, results_of, score_of
from ..episodes.rules import never_began
from ..episodes.tally import Sum
from .intervals import estimate_of


@dataclass(frozen=True, kw_only=True)
class PlayerScore:
    """One player's results in one `seat`, or in all its seats if that is `None`.

    `mean`, `stderr`, `interval`, `mean_range`, `scored` and `unknown` are as for a cell. The
    highest score wins, players who share it draw, and one who forfeits or is penalised loses. In
    `wins`, `draws` and `losses`, a leaf of a tree counts by its weight.
    """

    player: str
    seat: str | None
    scored: int
    unknown: int
    mean: float | None
    stderr: float | None
    interval: Range | None
    mean_range: Range | None
    wins: float
    draws: float
    losses: float
    win_rate: float | None
    """The share of those games that it won."""


class _Line:
    """The sums behind one `PlayerScore`."""

    def __init__(self, mean: Mean) -> None:
        self.mean, self.results = mean, {result: Sum() for result in RESULTS}
        self.values: set[float] = set()
        """Up to two of its scores, to tell whether they ever vary."""


class PlayerFigures:
    """Sums each player's scores and results. `seen` and `number` are those of the cell's reward."""

    def __init__(self, seen: SeenScores, number: Number) -> None:
        self.headline: str | None = None
        """The player whose score is each episode's `reward`."""
        self._seen, self._number = seen, number
        self._lines: dict[str, dict[str | None, _Line]] = {}
        self._unseated = Sum()
        """The episodes that failed before their first turn, and so might have had any seats."""

    def add(self, job: Job, episode: Episode, key: Hashable) -> None:
        """Count an episode under its task's `key`, which is by default the task's index."""
        if episode.game is None:
            if not never_began(episode):
                self._unseated.add(0, episode.weight)
            return
        self.headline, results = str(episode.game.trained[0]), results_of(episode)
        key = job.task_index if key is None else key
        for name, seat in episode.seats.items():
            score, lines = score_of(episode, name), self._lines.setdefault(name, {})
            for place in (None, seat):
                if (line := lines.get(place)) is None:
                    line = lines[place] = _Line(Mean(self._seen, number=self._number))
                line.mean.add_reward(episode, episode.rewards.get(name), score is None, key)
                if score is not None and len(line.values) < 2:
                    line.values.add(score)
                if name in results:
                    line.results[results[name]].add(1, episode.weight)

    @property
    def may_be_binary(self) -> bool:
        """False if some player has scored below 0 or above 1, so that any of them could."""
        return not self._lines or (self._seen.lowest, self._seen.highest) == (0, 1)

    def scores(self, missing: int) -> list[PlayerScore]:
        """Return the results so far, when so many planned episodes are still to be played."""
        return [
            self._score(name, seat, lines[seat], missing)
            for name, lines in self._lines.items()
            for seat in (None, *sorted(each for each in lines if each is not None))
        ]

    def _score(self, name: str, seat: str | None, line: _Line, missing: int) -> PlayerScore:
        mean = stderr = interval = None
        if tasks := line.mean.by_key().values():
            is_unanimous = len(line.values) == 1 and self.may_be_binary
            mean, stderr, interval = estimate_of(tasks, is_unanimous=is_unanimous)
        wins, draws, losses = games = [line.results[each].weight for each in RESULTS]
        return PlayerScore(
            player=str(name),
            seat=seat,
            scored=line.mean.scored,
            unknown=line.mean.unknown + self._unseated.count,
            mean=mean,
            stderr=stderr,
            interval=interval,
            mean_range=line.mean.range(missing + self._unseated.weight),
            wins=wins,
            draws=draws,
            losses=losses,
            win_rate=wins / sum(games) if any(games) else None,
        )
