"""Our end of the actors. Ray places and restarts them; a restarted one is told its work again."""

import asyncio
import math
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio

from rollout_transports.concurrency import TaskOwner, side_by_side, uninterrupted
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.events import log

from .program import Program
from .ray_shim import prefer_node
from .worker import NotOpen, Recipe, Worker, pack, unpack

TRIES = 4
_START_TIMEOUT = 300
_CLOSE_TIMEOUT = 15
# Not a whole CPU, or the actors of a dead node would find no room on the others.
_CPUS_EACH = 0.1


class ActorDied(RolloutError):
    """The call's fate is unknown, and the actor has lost all that it held."""


class Actors:
    """Up to `count` actors, each started when it is first needed."""

    def __init__(self, ray: Any, count: int | None) -> None:
        cpus = ray.cluster_resources().get("CPU", 0)
        self.count = count or max(int(cpus), 1)
        if self.count > round(cpus / _CPUS_EACH):
            raise UsageError(
                f"{self.count:,} actors are too many for a Ray cluster with {cpus:g} CPUs; "
                "ask for about one for each CPU, or add nodes"
            )
        self._ray = ray
        self._handles: list[Any] = []
        self._class = ray.remote(
            num_cpus=_CPUS_EACH,
            max_restarts=-1,
            max_concurrency=1_000_000,
            enable_task_events=False,
        )(Worker)

    @property
    def on_one_machine(self) -> bool:
        return len({each["NodeManagerAddress"] for each in self._ray.nodes() if each["Alive"]}) == 1

    @asynccontextmanager
    async def open(self, recipes: Sequence[Recipe]) -> AsyncIterator[list["Service"]]:
        """Open the first recipe in the first actor, and so on."""
        packed, program = [pack(recipe) for recipe in recipes], Program.here()
        self._handles += map(self._start, range(len(self._handles), len(packed)))
        pairs = zip(self._handles, packed, strict=False)
        services = [Service(self._ray, handle, program, recipe) for handle, recipe in pairs]
        try:
            await side_by_side(service.ready() for service in services)
            yield services
        finally:
            await uninterrupted(side_by_side(service.aclose() for service in services))

    def close(self) -> None:
        for handle in self._handles:
            self._ray.kill(handle)

    def _start(self, number: int) -> Any:
        """Suggests each node in turn, once per CPU: Ray's own SPREAD can crowd a busy cluster."""
        seats = sorted(
            (cpu, node["NodeID"])
            for node in self._ray.nodes()
            if node["Alive"]
            for cpu in range(math.ceil(node["Resources"].get("CPU", 0)))
        )
        wish = prefer_node(self._ray, seats[number % len(seats)][1])
        return self._class.options(scheduling_strategy=wish).remote()


class Service:
    """An object that is open in one actor."""

    def __init__(self, ray: Any, handle: Any, program: Program, recipe: bytes) -> None:
        self.life = 0
        """How many times it has been lost."""
        self._errors = ray.exceptions
        self._handle = handle
        self._program = program
        self._recipe = recipe
        self._key = uuid.uuid4().hex
        self._tasks = TaskOwner()
        self._opening: asyncio.Task[Exception | None] | None = None
        self._reached = False

    async def ready(self) -> None:
        """Wait until it is open, for the first time or after a death."""
        self._opening = opening = self._opening or self._tasks.spawn(self._open())
        if not opening.done():
            await asyncio.wait([opening])  # which others may share, so it is not cancelled with us
        if error := opening.result():
            raise error

    async def call(self, method: str, *arguments: Any) -> Any:
        """Raises `ActorDied` if it did. `ready` then waits for its successor."""
        life = self.life
        try:
            return await self._ask(self._handle.call.remote(self._key, method, pack(arguments)))
        except ActorDied:
            if life == self.life:
                self.life, self._opening = life + 1, None
                log().warning("actor_died", then="its unfinished work is run again")
            raise

    async def aclose(self) -> None:
        await self._tasks.aclose()
        if self._reached:
            with anyio.move_on_after(_CLOSE_TIMEOUT), suppress(self._errors.RayError):
                await self._handle.close.remote(self._key)

    async def _open(self) -> Exception | None:
        for _ in range(TRIES):
            try:
                await self._started()
                await self._ask(self._handle.open.remote(self._key, self._program, self._recipe))
            except ActorDied:
                continue
            except Exception as error:
                return error
            return None
        return keeps_dying("while loading the policy")

    async def _started(self) -> None:
        try:
            with anyio.fail_after(_START_TIMEOUT):
                await self._handle.ready.options(max_task_retries=-1).remote()
        except TimeoutError:
            raise RolloutError(
                f"Ray has not started an actor in {_START_TIMEOUT} s; see if it has free CPUs"
            ) from None
        except self._errors.RayError as error:
            raise RolloutError(
                f"Ray cannot start an actor; is rollout installed on every node? {error}"
            ) from None
        self._reached = True

    async def _ask(self, reference: Any) -> Any:
        try:
            value, error = unpack(await reference)
        except self._errors.RayError as failure:
            raise ActorDied(f"a Ray actor died ({type(failure).__name__})") from None
        if isinstance(error, NotOpen):
            raise ActorDied("a Ray actor was restarted")
        if error is not None:
            raise error
        return value


def keeps_dying(when: str) -> RolloutError:
    return RolloutError(
        f"a Ray actor died {TRIES} times {when}; look in Ray's logs for a policy that crashes "
        "its process, or a node that is out of memory"
    )
