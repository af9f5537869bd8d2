"""Works out which player each reward and each score of a game belongs to."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from rollout_transports.json_values import to_json_value
from rollout_transports.messages import StepResult
from rollout_transports.wire.replies import REWARD_PARTS, SEVERAL_REWARDS

from .episode import Episode, Name, Step
from .policy import CannotPlay

MOVER, ALL = "mover", "all"
SOURCES = ("observation.", "metadata.")
"""How a path into the env's reply begins."""


def seat_name(value: Any) -> str:
    """Return a seat as text, which is how it comes as a key of a JSON object."""
    value = to_json_value(value)
    value = int(value) if type(value) is float and value.is_integer() else value
    return value if isinstance(value, str) else json.dumps(value)


def seat_at(reply: StepResult | Step, path: str) -> str:
    """Return the seat that a reply names at this path, or raise `CannotPlay`."""
    where, *keys = path.split(".")
    value = getattr(reply, where)
    for key in keys:
        if not isinstance(value, dict | list):
            value = to_json_value(value, attributes=True)
        try:
            value = value[int(key) if isinstance(value, list) else key]
        except (LookupError, TypeError, ValueError):
            has = listed(value) if isinstance(value, dict) else "no fields"
            raise CannotPlay(
                f"Players reads a seat from {path}, but the env's {where} has no {key!r}; it has "
                f"{has or 'no fields'}"
            ) from None
        where += f".{key}"
    return seat_name(value)


def player_in(seats: Mapping[Name, str], seat: str, named_by: str) -> Name:
    """Return the name of the player in this seat, or raise `CannotPlay`."""
    for name, own in seats.items():
        if own == seat:
            return name
    raise CannotPlay(
        f"{named_by} names the seat {seat[:100]!r}, which no player has; the seats of Players are "
        f"{listed(seats.values())}. Name a player for each of the env's seats, or give seats="
    )


def paid_by(episode: Episode, step: Step) -> dict[Name, float]:
    """Return what a step paid each player that it paid. Raises `CannotPlay` if that is unknown."""
    game, seats, parts = episode.game, episode.seats, step.metadata.get(REWARD_PARTS)
    assert game is not None
    # An object may also hold the parts of one reward, which the wire has then read.
    names_a_seat = isinstance(parts, dict) and not parts.keys().isdisjoint(seats.values())
    if names_a_seat or isinstance(parts, list) or SEVERAL_REWARDS in step.metadata:
        found = by_player(episode, parts, "the env's reward")
        return {name: float(each) for name, each in found.items() if isinstance(each, int | float)}
    if step.reward is None:
        return {}
    if game.paid_to == ALL:
        return dict.fromkeys(seats, step.reward)
    try:
        return shares_of(episode, _payee(episode, step, game.paid_to), step.reward)
    except CannotPlay:
        if step.reward:
            raise
        return dict.fromkeys(seats, step.reward)  # nobody need be named for a 0


def _payee(episode: Episode, step: Step, paid_to: str | None) -> Name:
    if paid_to is None:
        raise CannotPlay(
            f"the env pays one number ({step.reward:g}), and Players cannot tell whose it is; give "
            "Players paid_to='mover', a seat, 'observation.PATH' or 'all', and zero_sum=True if "
            "the others lose what that player gains"
        )
    if paid_to != MOVER:
        seat = seat_at(step, paid_to) if paid_to.startswith(SOURCES) else paid_to
        return player_in(episode.seats, seat, paid_to)
    if step.player is None:
        raise CannotPlay("this episode was begun by Players; go on with Players too")
    return step.player


def shares_of(episode: Episode, player: Name, amount: float) -> dict[Name, float]:
    """Return what each gets when one player gets `amount`. In a zero-sum game the others pay it."""
    seats, is_zero_sum = episode.seats, episode.game and episode.game.zero_sum
    others = dict.fromkeys(seats, (0 - amount) / (len(seats) - 1)) if is_zero_sum else {}
    return others | {player: amount} if player in seats else {}


def known_pay(episode: Episode, step: Step) -> dict[Name, float]:
    """Return `paid_by`, or nothing if that is unknown, which only a score made of it must mind."""
    try:
        return paid_by(episode, step)
    except CannotPlay:
        return {}


def by_player(episode: Episode, given: Any, what: str) -> dict[Name, Any]:
    """Return a dict by player or seat, or a list by seat, by player. Or raise `CannotPlay`."""
    game, seats = episode.game, episode.seats
    assert game is not None
    if isinstance(given, list | tuple):
        if not game.order:
            raise CannotPlay(
                f"{what} is a list, and Players cannot tell which item is whose; give Players the "
                "env's seats in that order, as seats=[...]"
            )
        if len(given) != len(game.order):
            raise CannotPlay(
                f"{what} has {len(given)} items, for {len(game.order)} players; give Players one "
                "player for each of the env's seats"
            )
        given = dict(zip(game.order, given, strict=True))
    elif not isinstance(given, Mapping):
        if game.paid_to != ALL:
            raise CannotPlay(
                f"{what} is one value, and Players cannot tell whose it is; make it a dict by "
                "player or a list by seat, or give Players paid_to='all' if they share it"
            )
        return dict.fromkeys(seats, given)
    names = {str(name): name for name in seats}
    keyed = ((seat_name(key), value) for key, value in given.items())
    return {names[key] if key in names else player_in(seats, key, what): it for key, it in keyed}


def listed(names: Iterable[object]) -> str:
    return ", ".join(map(str, names))[:300]
