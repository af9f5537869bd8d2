"""One player's view of a game: an episode with only its own observations, actions and turns."""

from bisect import bisect_left
from dataclasses import replace

from rollout_transports.errors import UsageError
from rollout_transports.messages import StepResult
from rollout_transports.wire.replies import REWARD_PARTS, SEVERAL_REWARDS

from .episode import Episode, Name, Step, Turn, add_counts, add_up_cost
from .game import known_pay, listed
from .rules import bonus_of, ended_it, training_reward


class Views:
    """Each player's view of one episode. Each step and turn is read once, as the episode grows.

    A step of a view runs from one of the player's turns to its next. It has the observation of that
    next turn, and all that the player was paid in between.
    """

    def __init__(self, episode: Episode) -> None:
        self._views = {name: _empty_view(episode, name) for name in episode.seats}
        self._places: dict[Name, list[int]] = {name: [] for name in episode.seats}
        """The indices of each player's steps in the whole episode."""
        self._owed: dict[Name, float] = {}
        """What each player has been paid since the last observation that it was shown."""
        self._steps_read = self._turns_read = self._turns_given = 0
        self._latest: tuple[Turn, Turn] | None = None

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a copy of the episode makes its own

    def before_turn(self, episode: Episode, name: Name) -> Episode:
        """Return the view of the player whose turn it is."""
        if self._latest:  # the loop notes on a turn that the env refused its action
            self._latest[0].error = self._latest[1].error
        self._catch_up(episode, name)
        view = self._moving = self._views[name]
        self._turns_given = len(view.turns)
        return view

    def add_turns(self, episode: Episode) -> None:
        """Add to the whole episode what the player who is to move has added to its view so far."""
        view = self._moving
        for turn in view.turns[self._turns_given :]:
            episode.turns.append(replace(turn, step=len(episode.steps)))
            self._latest = turn, episode.turns[-1]
        self._turns_read, self._turns_given = len(episode.turns), len(view.turns)
        episode.tools = view.tools or episode.tools
        episode.redrawn |= view.redrawn
        if episode.requests:
            add_up_cost(episode)

    def at_end(self, episode: Episode, name: Name) -> Episode:
        """Return a player's view of an episode that has ended."""
        last = episode.last_decision
        self._catch_up(episode, last.player if last else None)
        view, places = self._views[name], self._places[name]
        self._show(episode, name, len(episode.steps))
        view.outcome, view.error, view.seconds = episode.outcome, episode.error, episode.seconds
        view.reward, view.bonus = episode.rewards.get(name), bonus_of(episode, name)
        view.reward_in_group = training_reward(episode, name)
        view.score_errors, view.weight = episode.score_errors, episode.weight
        view.redrawn, view.steps_cost = episode.redrawn, episode.steps_cost
        view.trained_from = bisect_left(places, episode.trained_from)
        if fork := episode.branched_from:
            view.branched_from = fork[0], bisect_left(places, fork[1])
        if ended_it(episode, name):
            view.last_decision, view.last_advantage = last, episode.last_advantage
        elif episode.last_advantage is not None:
            view.last_advantage = 0.0
        return view

    def _catch_up(self, episode: Episode, to_move: Name) -> None:
        steps = episode.steps
        for index in range(self._steps_read, len(steps)):
            if (mover := steps[index].player) in self._views:
                self._show(episode, mover, index)
                self._places[mover].append(index)
            add_counts(self._owed, known_pay(episode, steps[index]))
        self._steps_read = len(steps)
        if to_move in self._views:
            self._show(episode, to_move, len(steps))
        for turn in episode.turns[self._turns_read :]:
            mover = steps[turn.step].player if turn.step < len(steps) else to_move
            if mover in self._views:
                own = replace(turn, step=bisect_left(self._places[mover], turn.step))
                self._views[mover].turns.append(own)
        self._turns_read = len(episode.turns)

    def _show(self, episode: Episode, name: Name, steps: int) -> None:
        """Give a player the reply that followed so many steps, unless it has it already."""
        view, places = self._views[name], self._places[name]
        reply = episode.steps[steps - 1] if steps else episode.first
        if reply is None or (view.first is not None and len(view.steps) == len(places)):
            return
        metadata = reply.metadata
        if REWARD_PARTS in metadata:
            metadata = {
                k: v for k, v in metadata.items() if k not in (REWARD_PARTS, SEVERAL_REWARDS)
            }
        fields = reply.observation, self._owed.pop(name, None), reply.done, metadata
        if view.first is None:
            view.first = StepResult(*fields)
        else:
            own = episode.steps[places[-1]]
            view.steps.append(
                Step(own.action, *fields, own.decision, reply.truncated, own.advantage)
            )


def _empty_view(episode: Episode, name: Name) -> Episode:
    view = Episode(episode.task, episode.task_index, episode.sample, episode.attempts)
    view.meta, view.env, view.tools = episode.meta, episode.env, episode.tools
    view.player, view.seats = name, episode.seats
    # These are the whole episode's own objects, so what a model uses is counted there.
    view.usage, view.requests = episode.usage, episode.requests
    view.clock, view.costs = episode.clock, episode.costs
    return view


def view_of(episode: Episode, player: object) -> Episode:
    """Return one player's view of an ended episode of `Players`.

    It has that player's own observations, actions, turns and reward. Its last observation is the
    episode's last. Raises `UsageError` if the episode has no such player.
    """
    return Views(episode).at_end(episode, require_player(episode, player))


def require_player(episode: Episode, player: object) -> Name:
    """Return the name as the episode has it, or raise `UsageError` if it has no such player."""
    names = {str(name): name for name in episode.seats}
    if episode.game is None or str(player) not in names:
        has = f"its players are {listed(episode.seats)}" if episode.game else "it has no Players"
        raise UsageError(f"the episode has no player {player!r:.100}; {has}")
    return names[str(player)]


def only_trained(episode: Episode, function: str) -> Name:
    """Return the one trained player, if there are players. Raises `UsageError` for several."""
    trained = episode.game.trained if episode.game else (None,)
    if len(trained) > 1:
        raise UsageError(
            f"each of the players {listed(trained)} has its own rows and baseline; "
            f"call {function}(player=NAME), as with player=row.player"
        )
    return trained[0]
