"""The public policy for an env that several players take turns in."""

import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Set
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from rollout_transports.errors import UsageError
from rollout_transports.messages import StepResult

from ..episodes.episode import Answered, Decision, EndEpisode, Episode, Game, Name, Policy, Step
from ..episodes.game import ALL, MOVER, SOURCES, listed, player_in, seat_at, seat_name
from ..episodes.policy import CannotPlay, EnvInfo, NeedsOpening, as_async, opened
from ..episodes.rules import error_text
from ..episodes.views import Views
from .harness.harness import Harness
from .turn import GAVE_UP

_NO_HARNESS = (
    "a Harness cannot be one of Players, since its agent runs a whole episode; give that player a "
    "ModelPolicy or a function"
)


class Players(NeedsOpening):
    """Plays an env with several players, each by its own policy. One policy may play several.

    Each policy is given a view: an episode with only that player's observations, actions, turns
    and rewards, and its name as `player`. The whole episode has each player's score in `rewards`,
    and that of the first trained player as `reward`.

    Args:
        policies: Each player's policy, by name. Without `seats`, the names are the env's seats.
            They stay ints if all of them are, and are otherwise made text.
        turn: Where a reply names the seat that is to move: `"observation.PATH"`,
            `"metadata.PATH"`, or a function of the observation.
        seats: The env's seats, in the order of a list of rewards. Players with other names move on
            by one seat with each task.
        train: The players that `training_rows` gives rows for. By default all.
        paid_to: Whose a reward is if it is one number: `"mover"`, a seat, the seat that the reply
            names at `"observation.PATH"`, or `"all"`. A dict or a list of rewards needs none.
        zero_sum: Whether the others lose, in equal shares, what one player gains. It applies to a
            reward of one number, and to the price of a forfeit or a penalty.

    Raises:
        UsageError: An argument is bad, or names a player or a seat that there is not.
    """

    def __init__(
        self,
        policies: Mapping[Name, Policy],
        *,
        turn: str | Callable[[Any], Any],
        seats: Iterable[Name] | None = None,
        train: Iterable[Name] | Name | None = None,
        paid_to: Name | None = None,
        zero_sum: bool = False,
    ) -> None:
        if not (isinstance(policies, Mapping) and len(policies) > 1):
            raise UsageError("Players takes a dict of two or more policies, such as {0: a, 1: b}")
        names = _names(policies, "the dict of policies")
        kind = int if all(type(each) is int for each in policies) else str
        self.policies: dict[Name, Policy] = dict(
            zip(map(kind, names), policies.values(), strict=True)
        )
        for name, policy in self.policies.items():
            if isinstance(policy, Harness):
                raise UsageError(_NO_HARNESS)
            if not callable(policy) or isinstance(policy, Players):
                what = type(policy).__name__
                raise UsageError(f"the policy of {name} is a {what}; give a function or a model")
        if not (callable(turn) or (isinstance(turn, str) and turn.startswith(SOURCES))):
            raise UsageError(
                f"turn is {turn!r:.100}; say where the env names the seat that is to move, as "
                "'observation.PATH', 'metadata.PATH' or a function of the observation"
            )
        self.turn = turn
        self.seats = names if seats is None else _seats_for(names, _names(seats, "seats"))
        numbers = tuple(map(str, range(len(names))))
        self.game = Game(
            trained=tuple(map(kind, names if train is None else _trained(names, train))),
            order=numbers if set(self.seats) == set(numbers) else self.seats * (seats is not None),
            paid_to=_payee(self.seats, paid_to, zero_sum),
            zero_sum=bool(zero_sum),
        )

    def __repr__(self) -> str:
        return f"Players({listed(self.policies)})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != "_calls"}

    async def __call__(self, episode: Episode) -> Decision:
        if (views := episode.views) is None:
            self._seat(episode)
            views = episode.views = Views(episode)
        name = self._to_move(episode, len(episode.steps))
        view = views.before_turn(episode, name)
        try:
            choice = await self._calls[name](view)
        except EndEpisode as end:
            # One player ends the game for all, so it forfeits, whatever its reason.
            last = replace(end.decision or Decision(None, info={GAVE_UP: True}), player=name)
            reason = "it gave an answer in place of a move" if isinstance(end, Answered) else end
            raise EndEpisode(f"player {name}: {reason}", last, end.reward) from end
        finally:
            views.add_turns(episode)
            episode.on_end = episode.on_end or view.on_end  # so that a wrapped harness is stopped
        if view.on_end:
            raise CannotPlay(_NO_HARNESS)
        return replace(choice if isinstance(choice, Decision) else Decision(choice), player=name)

    def map(self, change: Callable[[Policy], Policy]) -> Self:
        """Return a copy with `change` applied to each policy, once even if it plays several."""
        changed = {id(each): change(each) for each in policies_in(self)}
        players = copy.copy(self)
        players.policies = {name: changed[id(each)] for name, each in self.policies.items()}
        return players

    @asynccontextmanager
    async def open_for(self, env: EnvInfo, task: Mapping[str, Any]) -> AsyncIterator[Policy]:
        async with AsyncExitStack() as stack:
            ready = {
                id(each): await stack.enter_async_context(opened(each, env, task))
                for each in policies_in(self)
            }
            yield self.map(lambda each: ready[id(each)])

    @cached_property
    def _calls(self) -> dict[Name, Callable[[Episode], Awaitable[Any]]]:
        return {name: as_async(each) for name, each in self.policies.items()}

    def _seat(self, episode: Episode) -> None:
        """Give each player its seat, and the steps that other policies have played from it."""
        names, count = list(self.policies), len(self.seats)
        if episode.seats.keys() != set(names) or set(episode.seats.values()) != set(self.seats):
            moved = [self.seats[(at + episode.task_index) % count] for at in range(count)]
            seats = map(str, names) if str(names[0]) in self.seats else moved
            episode.seats = dict(zip(names, seats, strict=True))
            for index, step in enumerate(episode.steps):
                name = self._to_move(episode, index)
                step.decision = replace(step.decision or Decision(step.action), player=name)
        episode.game = self.game

    def _to_move(self, episode: Episode, steps: int) -> Name:
        reply: Step | StepResult | None = episode.steps[steps - 1] if steps else episode.first
        assert reply is not None
        if isinstance(self.turn, str):
            return player_in(episode.seats, seat_at(reply, self.turn), self.turn)
        try:
            seat = seat_name(self.turn(reply.observation))
        except Exception as error:  # the user's code
            raise CannotPlay(f"the function turn= of Players raised {error_text(error)}") from error
        return player_in(episode.seats, seat, "the function turn=")


def policies_in(policy: Any) -> list[Any]:
    """Return the distinct policies of `Players`, or any other policy alone."""
    held = policy.policies.values() if isinstance(policy, Players) else [policy]
    return list({id(each): each for each in held}.values())


def _names(given: Any, what: str) -> tuple[str, ...]:
    if isinstance(given, str | set | frozenset) or not isinstance(given, Iterable):
        raise UsageError(f"{what} is a list, such as [0, 1], and not a {type(given).__name__}")
    names = tuple(map(seat_name, given))
    if len(set(names)) < len(names):
        raise UsageError(f"{what} has the same name twice ({listed(names)}); give each once")
    return names


def _seats_for(names: tuple[str, ...], seats: tuple[str, ...]) -> tuple[str, ...]:
    if len(seats) != len(names):
        raise UsageError(f"there are {len(seats)} seats for {len(names)} players; give one each")
    if set(names) != set(seats) and (both := sorted(set(names) & set(seats))):
        raise UsageError(
            f"{both[0]} is both a player and a seat; name every player after its seat, or none"
        )
    return seats


def _trained(names: tuple[str, ...], train: Iterable[Name] | Name) -> tuple[str, ...]:
    given = [train] if isinstance(train, str | int) else train
    trained = set(_names(list(given) if isinstance(given, Set) else given, "train"))
    if not trained or not trained <= set(names):
        unknown = listed(sorted(trained - set(names))) or "no player"
        raise UsageError(f"train names {unknown}; choose from the players {listed(names)}")
    return tuple(name for name in names if name in trained)


def _payee(seats: tuple[str, ...], paid_to: Name | None, zero_sum: bool) -> str | None:
    payee = None if paid_to is None else seat_name(paid_to)
    if not (payee is None or payee in (MOVER, ALL, *seats) or payee.startswith(SOURCES)):
        raise UsageError(
            f"paid_to is {paid_to!r:.100}; use 'mover', 'all', 'observation.PATH', "
            f"'metadata.PATH' or one of the seats {listed(seats)}"
        )
    if zero_sum and payee == ALL:
        raise UsageError("paid_to='all' and zero_sum contradict each other; leave one out")
    return payee
