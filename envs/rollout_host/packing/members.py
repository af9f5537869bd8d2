"""One session of a pack. With the same seed, its episode equals one in a process of its own."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

from rollout_envs.frames import lasting_arguments

from ..audit import auditor
from ..disks.archive import NO_FILES
from ..entropy import keyed_source, new_key
from ..instance import CannotPack, Instance
from ..preparation import EnvProcess
from ..replies import Responder, dump, parse
from ..seeding import Known
from ..status import signature_of
from ..worker import Arguments, Reset
from .common_variables import WATCHED_ENVS, WATCHED_REQUESTS, CommonVariables
from .random_state import RandomStates

T = TypeVar("T")
_NO_SESSION = -1  # to blame for a crash in an ended episode's env, in place of the next episode


class Shared:
    """What the members of one pack have in common."""

    def __init__(self, process: EnvProcess) -> None:
        self.process, self.generators = process, process.imported.generators
        self.random = RandomStates(self.generators, process.imported.common_generators)
        assert process.env is not None
        self.variables = CommonVariables(process.env, self.random)
        self.envs = itertools.count()
        """Numbers the envs that the members build."""
        self._known_at_start = self.generators.known()
        self._has_connected = False

    def refuse_counting(self, arguments: Arguments) -> None:
        """Raise `CannotPack` if the env counts such resets. The first call runs a trial."""
        process, signature = self.process, signature_of(arguments)
        if process.status.counts_resets(signature) is None:
            activity = process.status.activity[process.worker.slot]
            # The trial plays the env that the process began with, and must seed its generators.
            with self.generators.only_for(self.random.common | self._known_at_start):
                process.detect_counting(Reset(b"", arguments, None, None, None, [], signature))
            process.set_activity(activity + 2)  # a crash from now on is no longer a build's
        if process.status.counts_resets(signature):
            raise CannotPack("it picks each problem by counting its resets")

    def has_connected(self) -> bool:
        """Return whether any env here has used a socket. A new episode makes the auditor forget."""
        self._has_connected |= auditor().connected
        return self._has_connected


class Member(ABC):
    """The requests that a pack passes on. It sends an error frame for whatever they raise."""

    def __init__(self, shared: Shared) -> None:
        self._shared, self._process, self._states = shared, shared.process, shared.random
        self._random = shared.random.new_state()

    @abstractmethod
    def reset(
        self, body: bytes, is_first: bool, number: int | None, start: bytes | None
    ) -> tuple[bytes, bytes]:
        """Return the reply, and the `start` with which another member would play the same episode.

        `is_first` and `number` are the `ANEW` and the `DEAL` of a reset's frame.
        """

    @abstractmethod
    def step(self, body: bytes) -> bytes: ...

    @abstractmethod
    def answer(self, kind: str, body: bytes) -> bytes: ...

    @abstractmethod
    def close(self) -> None:
        """Close the env, if there is one, and ignore its errors as a stock server does."""


class JsonMember(Member):
    """Builds an env for each episode, and answers with the standard frames."""

    def __init__(self, shared: Shared) -> None:
        super().__init__(shared)
        self._env: Instance | None = None
        self._context = self._process.loop.new_context()
        self._known: Known = {}
        self._lasting: set[str] = set()  # the arguments that this env may have kept from resets
        self._is_reused = False
        self._requests_to_watch = 0

    def reset(
        self, body: bytes, is_first: bool, number: int | None, start: bytes | None
    ) -> tuple[bytes, bytes]:
        arguments, key = parse(body) or {}, start or new_key()
        self._shared.refuse_counting(arguments)
        given, seed = lasting_arguments(arguments).keys(), arguments.get("seed")
        needs_earlier = not is_first and bool(self._lasting - given)
        self._is_reused = self._env is not None and (self._process.worker.reuse or needs_earlier)
        if not self._is_reused:
            self._renew()
        self._lasting |= given
        reply = self._run(self._reset, arguments, body, key, seed, number)
        if self._states.find_new_globals():  # it drew from a library that was not yet there to seed
            self.close()
            return self.reset(body, is_first, number, key)
        return reply, key

    def step(self, body: bytes) -> bytes:
        if self._env is None or self._requests_to_watch:
            return self.answer("step", body)
        self._states.switch_to(self._random)
        return self._context.run(self._responder.answer, "step", parse(body), body)

    def answer(self, kind: str, body: bytes) -> bytes:
        if kind == "files":
            return dump(NO_FILES)
        if kind == "get":
            raise CannotPack("a route of its app, such as for a score, knows no session")
        if self._env is None:
            self._renew()
            self._run(self._begin, new_key(), None)
        if kind == "fork":
            return self._run(self._refuse_clone)
        return self._run(self._responder.answer, kind, parse(body), body)

    def close(self) -> None:
        env, self._env, self._lasting = self._env, None, set()
        if env is not None:
            running, slot = self._process.status.packed_session, self._process.worker.slot
            number, running[slot] = running[slot], _NO_SESSION
            with suppress(Exception):
                self._run(env.close)
            running[slot] = number

    def _renew(self) -> None:
        """Close the env, and keep nothing of it for the next."""
        self.close()
        self._random, self._known = self._states.new_state(), {}
        self._context = self._process.loop.new_context()
        self._requests_to_watch = WATCHED_REQUESTS * (next(self._shared.envs) < WATCHED_ENVS)

    def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Call the env's code with this session's random state and context variables."""
        watching: AbstractContextManager[None] = nullcontext()
        if self._requests_to_watch:
            self._requests_to_watch -= 1
            watching = self._shared.variables.watching(self._random)
        with watching:
            self._states.switch_to(self._random)
            return self._context.run(work, *arguments)

    def _reset(
        self, arguments: Arguments, body: bytes, key: bytes, seed: Any, number: int | None
    ) -> bytes:
        self._begin(key, seed)
        reply = self._responder.answer("reset", arguments, body)
        if not self._is_reused:
            self._shared.generators.after_reset(number)
        return reply

    def _begin(self, key: bytes, seed: Any) -> None:
        """Build the env unless it is reused, and seed its generators and the common ones."""
        process, generators = self._process, self._shared.generators
        assert process.env is not None and process.factory is not None
        self._shared.has_connected()
        is_reused = self._env is not None
        with generators.only_for(self._states.common | self._known):
            generators.begin(seed)
            generators.entropy.source = keyed_source(key)
            if self._env is None:
                self._env = process.factory.another_like(process.env, process.loop)
                self._responder = Responder(self._env, process.imported, process.worker)
            if is_reused or process.worker.reuse:  # a replay builds an env, and must draw alike
                generators.entropy.source = keyed_source(key + b"reset")
                generators.reseed()
            generators.before_reset(seed)
        self._known = generators.known()

    def _refuse_clone(self) -> bytes:
        """Tell the client to fork by a replay, or what that would risk, as a `Session` does."""
        risk = None
        if self._shared.has_connected():
            risk = "act on the outside again"
        elif self._is_reused:
            risk = "lack what the session's earlier episodes left"
        seeds = None if risk else str(self._shared.generators.seeds_checksum)
        data = {"refused": "other sessions in its process", "risk": risk, "seeds": seeds}
        return dump({"type": "fork", "data": data | {"files": {}}})
