"""Chooses among the replicas of a model, and checks that they all serve the same one."""

import copy
import random
import threading
from collections.abc import Container, Sequence
from time import monotonic

import anyio

from rollout_transports.concurrency import TaskOwner
from rollout_transports.errors import ConnectFailed, RolloutError, is_transient
from rollout_transports.events import log

from ..episodes.episode import Episode, Turn, shared_steps
from ..episodes.policy import CannotPlay
from .refusals import RATE_LIMITED
from .replica import Identity, Replica

_CHECK_TIMEOUT = 5.0  # seconds for a replica to say what it serves, while another is up
_SILENCE = 20.0  # seconds with no reply before a replica is checked, and then for it to answer
_WRITTEN_BY = "replica"  # a key of `Turn.extra`
_choosing = threading.Lock()  # several event loops may share the replicas' state
_ties = random.Random()  # not the global generator, which trainers seed


class Replicas:
    """Keeps an episode on one replica, for its prefix cache, for as long as that one is up."""

    def __init__(self, replicas: Sequence[Replica], model: str) -> None:
        self.all, self._model = replicas, model
        self.identity: Identity | None = None
        self._agreeing: list[Replica] = []
        self._identifying = anyio.Lock()
        self._failure: tuple[float, RolloutError] | None = None
        self._tasks = TaskOwner()
        if len(replicas) > 1:
            self._tasks.spawn(self._watch_for_hangs())

    async def aclose(self) -> None:
        await self._tasks.aclose()
        for each in self.all:
            await each.aclose()

    def choose(self, episode: Episode, tried: Container[Replica]) -> Replica:
        """Return the episode's replica, or else move it to the least busy that it has not `tried`.

        One request at a time goes to a replica that is down, to see whether it is back.
        """
        if len(self.all) == 1:
            return self.all[0]
        with _choosing:
            up = self.up(tried)
            if home := next((each for each in up if id(episode) in each.state.episodes), None):
                return home
            untried = [each for each in self.all if each not in tried] or self.all
            due = [each for each in untried if each.state.is_due_a_try]
            chosen = self._of_parent(episode, up) or min(
                due or up or [max(untried, key=_readiness)],
                key=lambda each: (each.state.load(), _ties.random()),
            )
            self._forget(episode)
            chosen.state.episodes[id(episode)] = episode
            return chosen

    def note_turn(self, turn: Turn, replica: Replica) -> None:
        turn.extra[_WRITTEN_BY] = self.all.index(replica)

    def _of_parent(self, episode: Episode, up: list[Replica]) -> Replica | None:
        """Return the replica that has cached the turns that a new branch shares, if it is up."""
        if not episode.turns or episode.turns[-1].step >= shared_steps(episode):
            return None
        number = episode.turns[-1].extra.get(_WRITTEN_BY)
        return next((each for each in up if self.all.index(each) == number), None)

    def up(self, tried: Container[Replica]) -> list[Replica]:
        return [each for each in self.all if each.state.is_up and each not in tried]

    def release(self, episode: Episode) -> None:
        """Let the episode's next request go to any replica."""
        with _choosing:
            self._forget(episode)

    def _forget(self, episode: Episode) -> None:
        for each in self.all:
            each.state.episodes.pop(id(episode), None)

    async def identify(self) -> Identity:
        """Ask all the replicas what they serve, unless that is known. It is enough that one says.

        Raises `CannotPlay` if they differ, and a replica's error if none can be asked.
        """
        began = monotonic()
        async with self._identifying:
            if self._failure and self._failure[0] > began:  # while this call waited for its turn
                raise copy.copy(self._failure[1])
            if self.identity is None:
                try:
                    self.identity = await self._agreed_identity()
                except RolloutError as error:
                    self._failure = monotonic(), error
                    raise
        return self.identity

    async def _ask_all(
        self, patience: float
    ) -> tuple[dict[Replica, Identity], dict[Replica, RolloutError]]:
        """Return the answers and errors that come by `patience` seconds after the first answer."""
        found: dict[Replica, Identity] = {}
        errors: dict[Replica, RolloutError] = {}

        async def ask(replica: Replica) -> None:
            try:
                found[replica] = await replica.identify(self._model)
                scope.deadline = min(scope.deadline, anyio.current_time() + patience)
            except RolloutError as error:
                errors[replica] = error

        with anyio.CancelScope() as scope:
            async with anyio.create_task_group() as group:
                for each in self.all:
                    group.start_soon(ask, each)
        return found, errors

    async def _agreed_identity(self) -> Identity:
        found, errors = await self._ask_all(_CHECK_TIMEOUT)
        lasting = [error for error in errors.values() if not is_transient(error)]
        if lasting or not found:
            raise [*lasting, *errors.values()][0]
        first, *others = sorted(found, key=lambda each: found[each].context is None)
        for each in others:
            if difference := _difference(each, found[each], first, found[first]):
                raise CannotPlay(difference)
        for each in self.all:
            if each not in found:
                self.mark_down(each, errors.get(each) or _silent(each, _CHECK_TIMEOUT))
        self._agreeing = [first, *others]
        return found[first]

    async def check(self, replica: Replica) -> None:
        """Ask a replica that has been down what it serves, since it may have been started anew.

        Raises a transient error if it is still down or has changed, and `CannotPlay` if it answers
        for the first time and differs from the others.
        """
        is_known = replica in self._agreeing
        if len(self.all) == 1 or (is_known and not replica.state.failures):
            return
        assert self.identity is not None
        found = None
        with anyio.move_on_after(_CHECK_TIMEOUT if self.up([replica]) else None):
            found = await replica.identify(self._model)
        if found is None:
            raise _silent(replica, _CHECK_TIMEOUT)
        if difference := _difference(replica, found, self._agreeing[0], self.identity):
            raise (ConnectFailed if is_known else CannotPlay)(difference)
        if replica not in self._agreeing:
            self._agreeing.append(replica)

    async def _watch_for_hangs(self) -> None:
        """Leave a replica that neither replies nor lists its models, while another lists them."""
        while True:
            await anyio.sleep(_SILENCE)
            if not (silent := [each for each in self.all if each.seconds_silent() > _SILENCE]):
                continue
            found, errors = await self._ask_all(_SILENCE)
            for each in silent:
                has_answered = each in found or each in errors or each.seconds_silent() < _SILENCE
                if found and not has_answered:
                    self.mark_down(each, _silent(each, _SILENCE))
                    each.time_out_requests()

    def note_failure(self, replica: Replica, error: RolloutError) -> None:
        """Mark a replica as down if it gave no response, or was down already.

        Any other failure may be the request's fault, until another replica serves that request.
        """
        replica.slow_down_if_full(error)
        if replica.state.failures or (is_transient(error) and error.status is None):
            self.mark_down(replica, error)

    def mark_down(self, replica: Replica, error: RolloutError) -> None:
        if error.status in RATE_LIMITED:
            return
        if not replica.state.failures and len(self.all) > 1:
            log().warning("replica_down", replica=replica.endpoint.url, error=error.message)
        replica.mark_down()

    def note_abandoned(self, replica: Replica, sent_at: float) -> None:
        """Take a replica to hang if only others have replied since a request was sent to it."""
        answering = [each for each in self.all if each.state.congestion.last_reply > sent_at]
        if answering and replica not in answering:
            replica.mark_down()


def _readiness(replica: Replica) -> tuple[float, float]:
    """Rank replicas of which none is up: by the end of any pause, and then by the latest reply."""
    congestion = replica.state.congestion
    return -max(congestion.paused_until - monotonic(), 0), congestion.last_reply


def _silent(replica: Replica, seconds: float) -> ConnectFailed:
    message = f"it did not list its models within {seconds:g} s; check its log"
    return ConnectFailed(message, endpoint=replica.endpoint.url)


def _difference(replica: Replica, found: Identity, other: Replica, known: Identity) -> str | None:
    """Return a message if two replicas differ in anything that both state."""
    if found.model and known.model and found.model != known.model:
        its, others = f"serves {found.model!r}", f"gave {known.model!r}"
    elif found.context and known.context and found.context != known.context:
        its, others = f"has a context of {found.context:,} tokens", f"gave {known.context:,}"
    elif found.model and known.model and found.provider != known.provider:
        its, others = "is one kind of server", "is another"
    else:
        return None
    return (
        f"{replica.endpoint.url} {its}, but {other.endpoint.url} {others}; "
        "start all the replicas in base_url alike"
    )
