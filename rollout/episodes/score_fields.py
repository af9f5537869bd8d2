"""Finds the fields of a reply that are named like a score, to propose them for `--score`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from rollout_transports.json_values import to_json_value

from .episode import Episode
from .rules import FINISHED

MAX_SCORE_SEARCHES = 20
"""The number of truncated episodes to search for a final score, if none ends by itself."""

_SCORE = re.compile(r"_(scores?|rewards?|returns|grade|accuracy|(episode|total)_return|pass_rate)_")
_LIMIT = re.compile(r"_(max|maximum|min|minimum|possible|threshold|target|weights?)_")
_OF_ONE_STEP = re.compile(r"(?<!total)(?<!episode)(?<!final)(?<!cumulative)_rewards?_")
_MAX_SHOWN = 3
_LONGEST_LIST = 4  # a score for each player; a longer list is a history or an array
_MAX_FIELDS = 2000


def score_fields(value: dict[str, Any]) -> dict[str, float]:
    """Return the numbers that are named like a score, by dotted path."""
    return {
        path: number
        for path, number in islice(_numbers_in(value, ()), _MAX_FIELDS)
        if _SCORE.search(words := underscored_words(path)) and not _LIMIT.search(words)
    }


def underscored_words(path: str) -> str:
    """Return a path's words between underscores: `info.finalScore` gives `_info_final_score_`."""
    return "_" + re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", path).lower() + "_"


def _numbers_in(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, float]]:
    if isinstance(value, dict):
        for key, item in value.items():
            if key and "." not in key:  # no path can name those keys
                yield from _numbers_in(item, (*path, key))
    elif isinstance(value, list) and len(value) <= _LONGEST_LIST:
        for index, item in enumerate(value):
            yield from _numbers_in(item, (*path, str(index)))
    elif type(value) in (int, float) and abs(value) < 1e300:  # also false for NaN
        yield ".".join(path), value


def final_scores(ending: dict[str, Any]) -> dict[str, float]:
    """Return the fields at an episode's end that are named like a score of the whole episode."""
    found = score_fields(ending)
    return {path: found[path] for path in found if not _OF_ONE_STEP.search(underscored_words(path))}


class OwnScores:
    """The means of the final scores that the env itself reports, to show beside the sum.

    The fields are chosen once, by name. Each mean is what `--score` with that field would give, so
    a truncated episode that lacks the field counts as 0.
    """

    def __init__(self) -> None:
        self._totals: dict[str, float] = {}
        self._lacking: defaultdict[str, float] = defaultdict(float)
        self._episodes, self._weight = 0, 0.0
        self._looking = True

    def add(self, episode: Episode) -> None:
        if not (episode.outcome in FINISHED and (self._looking or self._totals)):
            return
        self._episodes += 1
        self._weight += (weight := episode.weight)
        last = episode.steps[-1] if episode.steps else episode.first
        ending = {name: getattr(last, name, None) for name in ("observation", "metadata")}
        ending = to_json_value(ending | {"state": episode.readings.get("state")}, attributes=True)
        if self._looking:
            self._totals = dict.fromkeys(islice(final_scores(ending), _MAX_SHOWN), 0.0)
            ended = episode.outcome == "done" or self._episodes >= MAX_SCORE_SEARCHES
            self._looking = not (self._totals or ended)
        numbers = dict(islice(_numbers_in(ending, ()), _MAX_FIELDS)) if self._totals else {}
        for path in self._totals:
            self._totals[path] += numbers.get(path, 0) * weight
            self._lacking[path] += (path not in numbers and episode.outcome == "done") * weight

    def means(self) -> dict[str, float]:
        counts = {path: self._weight - self._lacking[path] for path in self._totals}
        return {path: total / counts[path] for path, total in self._totals.items() if counts[path]}
