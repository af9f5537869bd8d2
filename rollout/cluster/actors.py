"""The driver's side of the Ray actors: starts them, and reopens a service after a restart."""

import asyncio
import math
import uuid
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio

from rollout_transports.concurrency import TaskOwner, run_concurrently, uninterrupted
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.events import log

from .program import Program
from .ray_shim import prefer_node
from .worker import NotOpen, ServiceFactory, Worker, pack, unpack

MAX_TRIES = 4
_START_TIMEOUT = 300
_CLOSE_TIMEOUT = 15
# Not a whole CPU, or the actors of a dead node would find no room on the others.
_CPUS_EACH = 0.1


class ActorDied(RolloutError):
    """An actor died, with all that it held. The call may or may not have run."""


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
    async def open(self, factories: Sequence[ServiceFactory]) -> AsyncIterator[list["Service"]]:
        """Open one service in each of the first actors, and yield them in the same order."""
        packed, program = [pack(factory) for factory in factories], Program.capture()
        self._handles += map(self._start, range(len(self._handles), len(packed)))
        pairs = zip(self._handles, packed, strict=False)
        services = [Service(self._ray, handle, program, factory) for handle, factory in pairs]
        try:
            await run_concurrently(service.ready() for service in services)
            yield services
        finally:
            await uninterrupted(run_concurrently(service.aclose() for service in services))

    def close(self) -> None:
        for handle in self._handles:
            self._ray.kill(handle)

    def _start(self, number: int) -> Any:
        """Start an actor, taking the nodes' CPUs in turn. Ray's SPREAD can crowd a busy cluster."""
        cpus_by_node = sorted(
            (cpu, node["NodeID"])
            for node in self._ray.nodes()
            if node["Alive"]
            for cpu in range(math.ceil(node["Resources"].get("CPU", 0)))
        )
        placement = prefer_node(self._ray, cpus_by_node[number % len(cpus_by_node)][1])
        return self._class.options(scheduling_strategy=placement).remote()


class Service:
    """The driver's handle on an object that is open in one actor."""

    def __init__(self, ray: Any, handle: Any, program: Program, factory: bytes) -> None:
        self.generation = 0
        """How many times its actor has died."""
        self._errors = ray.exceptions
        self._handle = handle
        self._program = program
        self._factory = factory
        self._key = uuid.uuid4().hex
        self._tasks = TaskOwner()
        self._opening: asyncio.Task[Exception | None] | None = None
        self._reached = False

    async def ready(self) -> None:
        """Wait until the service is open, for the first time or after its actor's restart."""
        self._opening = opening = self._opening or self._tasks.spawn(self._open())
        if not opening.done():
            await asyncio.wait([opening])  # which others may share, so it is not cancelled with us
        if error := opening.result():
            raise error

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the service. After `ActorDied`, call `ready` before trying again."""
        generation = self.generation
        try:
            return await self._fetch(self._handle.call.remote(self._key, method, pack(arguments)))
        except ActorDied:
            if generation == self.generation:
                self.generation, self._opening = generation + 1, None
                log().warning("actor_died", then="its unfinished work is run again")
            raise

    async def aclose(self) -> None:
        await self._tasks.aclose()
        if self._reached:
            with anyio.move_on_after(_CLOSE_TIMEOUT), suppress(self._errors.RayError):
                await self._handle.close.remote(self._key)

    async def _open(self) -> Exception | None:
        for _ in range(MAX_TRIES):
            try:
                await self._wait_for_actor()
                await self._fetch(self._handle.open.remote(self._key, self._program, self._factory))
            except ActorDied:
                continue
            except Exception as error:
                return error
            return None
        return repeated_death_error("while loading the policy")

    async def _wait_for_actor(self) -> None:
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

    async def _fetch(self, reference: Any) -> Any:
        try:
            value, error = unpack(await reference)
        except self._errors.RayError as failure:
            raise ActorDied(f"a Ray actor died ({type(failure).__name__})") from None
        if isinstance(error, NotOpen):
            raise ActorDied("a Ray actor was restarted")
        if error is not None:
            raise error
        return value


def repeated_death_error(when: str) -> RolloutError:
    return RolloutError(
        f"a Ray actor died {MAX_TRIES} times {when}; look in Ray's logs for a policy that crashes "
        "its process, or a node that is out of memory"
    )
