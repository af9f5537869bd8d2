"""Says whether each player of a game won, drew or lost."""

from typing import Literal, TypeAlias

from .episode import Episode
from .rules import FINISHED, ended_it, is_forfeit, reaches, training_reward

Result: TypeAlias = Literal["win", "draw", "loss"]
RESULTS: tuple[Result, ...] = ("win", "draw", "loss")


def score_of(episode: Episode, player: str) -> float | None:
    """Return a player's score, with 0 if it was paid nothing, or `None` if it is unknown."""
    return None if training_reward(episode, player) is None else episode.rewards.get(player) or 0.0


def results_of(episode: Episode) -> dict[str, Result]:
    """Return the result of each player whose result is known.

    A player who forfeits or pays the penalty loses, or it could draw by quitting. Of the others,
    the one with the highest score wins, and several who share it draw.
    """
    broke_off = is_forfeit(episode) or episode.outcome not in FINISHED
    scores = {name: score_of(episode, name) for name in episode.seats}
    culprits = [name for name in scores if broke_off and ended_it(episode, name)]
    if any(scores[name] is None for name in culprits):
        return {}
    results: dict[str, Result] = dict.fromkeys(culprits, "loss")
    others = {name: score for name, score in scores.items() if name not in culprits}
    if culprits and len(others) == 1:
        return results | dict.fromkeys(others, "win")
    if None in others.values():
        return results
    highest = max((score or 0.0 for score in others.values()), default=0.0)
    best = [name for name, score in others.items() if reaches(score, highest)]
    top: Result = "win" if len(best) == 1 else "draw"
    return results | {name: top if name in best else "loss" for name in others}
