"""One session of a pack. With the same seed, its episode equals one in a process of its own."""

from abc import ABC, abstractmethod
from contextlib import suppress
from typing import Any

from rollout_envs.frames import lasting_arguments

from ..audit import auditor
from ..entropy import keyed_source, new_key
from ..instance import CannotPack, Instance
from ..preparation import EnvProcess
from ..replies import Responder, dump, parse
from ..seeding import Known
from ..status import signature_of
from ..worker import Arguments, Reset
from .random_state import RandomStates

_NO_FILES = dump({"type": "files", "data": {"base64": "", "more": False, "incomplete": None}})


class Shared:
    """What the members of one pack have in common."""

    def __init__(self, process: EnvProcess) -> None:
        self.process, self.generators = process, process.imported.generators
        self.random = RandomStates(self.generators, process.imported.common_generators)
        self._has_connected = False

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
        self._known: Known = {}
        self._lasting: set[str] = set()  # the arguments that this env may have kept from resets
        self._is_reused = False

    def reset(
        self, body: bytes, is_first: bool, number: int | None, start: bytes | None
    ) -> tuple[bytes, bytes]:
        arguments, key = parse(body) or {}, start or new_key()
        self._refuse_counting(arguments)
        given, seed = lasting_arguments(arguments).keys(), arguments.get("seed")
        needs_earlier = not is_first and bool(self._lasting - given)
        self._is_reused = self._env is not None and (self._process.worker.reuse or needs_earlier)
        if not self._is_reused:
            self.close()
        self._begin(key, seed)
        self._lasting |= given
        reply = self._responder.answer("reset", arguments, body)
        if not self._is_reused:
            self._shared.generators.after_reset(number)
        return reply, key

    def step(self, body: bytes) -> bytes:
        if self._env is None:
            self._begin(new_key(), None)
        self._states.switch_to(self._random)
        return self._responder.answer("step", parse(body), body)

    def answer(self, kind: str, body: bytes) -> bytes:
        if kind == "files":
            return _NO_FILES
        if self._env is None:
            self._begin(new_key(), None)
        self._states.switch_to(self._random)
        return (
            self._refuse_clone()
            if kind == "fork"
            else self._responder.answer(kind, parse(body), body)
        )

    def close(self) -> None:
        env, self._env, self._lasting = self._env, None, set()
        if env is not None:
            self._states.switch_to(self._random)
            with suppress(Exception):
                env.close()

    def _begin(self, key: bytes, seed: Any) -> None:
        """Build the env unless it is reused, and seed its generators and the common ones."""
        process, generators = self._process, self._shared.generators
        assert process.env is not None and process.factory is not None
        self._shared.has_connected()
        if self._env is None:
            self._random, self._known = self._states.new_state(), {}
        self._states.switch_to(self._random)
        with generators.only_for(self._states.common | self._known):
            generators.begin(seed)
            generators.entropy.source = keyed_source(key)
            if self._env is None:
                self._env = process.factory.another_like(process.env, process.loop)
                self._responder = Responder(self._env, process.imported, process.worker)
            else:
                generators.reseed()
            generators.before_reset(seed)
        self._known = generators.known()

    def _refuse_counting(self, arguments: Arguments) -> None:
        status, signature = self._process.status, signature_of(arguments)
        if status.counts_resets(signature) is None:
            self._process.detect_counting(Reset(b"", arguments, None, None, None, [], signature))
        if status.counts_resets(signature):
            raise CannotPack("it picks each problem by counting its resets")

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
