"""Brings a new process to the start of an episode: builds its env and runs earlier resets."""

import socket
import sys
import time
from contextlib import suppress
from functools import partial
from typing import Literal

from . import memory
from .audit import auditor
from .env_factory import EnvFactory
from .event_loop import LazyLoop
from .fork_obstacles import ForkObstacles
from .importing import ImportedEnv
from .instance import Instance
from .status import BUILDING
from .trials import construction, counting, lazy_imports
from .worker import Arguments, Reset, Setup, Worker

_SLOW_CONSTRUCTOR = 0.5  # seconds


class EnvProcess:
    """This process's env and event loop, and the client that it is to serve.

    A template's fork inherits the env and the loop, and sets its own worker, link and channel.
    """

    def __init__(self, imported: ImportedEnv, worker: Worker, channel: socket.socket) -> None:
        assert worker.link is not None
        self.imported, self.status = imported, imported.status
        self.worker, self.link, self.channel = worker, worker.link, channel
        self.loop = LazyLoop()
        self.env: Instance | None = None
        self.factory: EnvFactory | None = None
        """What built the env."""
        self.has_late_imports = False
        self._obstacles = ForkObstacles()
        self._effects = construction.ConstructorEffects()

    def prepare(self) -> Literal["serve", "template", "exit"]:
        """Do the worker's setup, and return what this process is to do next.

        That is to serve the worker, to become a template, or to exit so that the master starts
        another process. Raises whatever building the env raises.
        """
        reset, setup, self._memory_before = self.worker.reset, self.worker.setup, memory.resident()
        if reset and setup is Setup.IMPORT_PACKAGES:
            return "template" if self._import_packages(reset) else "exit"
        if reset and setup is Setup.DETECT_COUNTING:
            self.detect_counting(reset)
            if self.status.counts_resets(reset.signature) and not reset.prerequisites:
                return "exit"  # the episode must start from a checkpoint
        if self.worker.is_session or setup or self.env:
            if self._prepare_env():
                return "template"
            self.imported.disk.mark_start()
        return "serve"

    def record_memory(self) -> None:
        """Tell the master if this process has needed more memory than any before it."""
        largest = self.status.session_bytes
        largest.value = max(memory.cost(self._memory_before), largest.value)

    def set_activity(self, activity: int) -> None:
        """Show the master that this process is `BUILDING` or `CLOSING`."""
        self.status.activity[self.worker.slot] = activity

    def seed_for(self, reset: Reset, arguments: Arguments, offset: int = 0) -> object:
        """Return the generators' seed for a reset, or for the one `offset` places from it.

        A counted reset runs twice: for its episode, and on the way to later ones. Both runs must
        draw alike, or an env that takes its problems from a shrinking list would repeat them.
        """
        seed, number = arguments.get("seed"), None if reset.prerequisites else reset.number
        if seed is None and number is not None and self.status.counts_resets(reset.signature):
            return self.imported.salt, reset.series, number + offset
        return seed

    def fork_obstacle(self, *host_descriptors: int) -> str | None:
        """Get ready to fork. Name anything that the env has and a fork could not copy."""
        self.loop.before_fork()
        ours = self.link.fileno(), self.channel.fileno(), *self.loop.wakeup_descriptors
        held = self._obstacles.before_clone([*ours, *host_descriptors])
        return held or self.imported.disk.fork_obstacle()

    def _import_packages(self, reset: Reset) -> bool:
        """Import what the reset would. Return whether this process can then be a template."""
        self.loop.before_fork()
        imports = lazy_imports.find(partial(self._start_trial, reset), reset.arguments)
        if imports is None:
            return False
        self.set_activity(BUILDING)
        self.imported.generators.begin()
        with self.imported.generators.tracking():
            if not lazy_imports.repeat(imports) or self.fork_obstacle():
                return False
        self.has_late_imports = self.status.imports_late.value = True
        return True

    def detect_counting(self, reset: Reset) -> None:
        """Record whether the env counts resets such as this one, if a trial can tell."""
        self.loop.before_fork()
        start, progress = partial(self._start_trial, reset), self._restart_step_timer
        counts = counting.counts_resets(start, reset.arguments, self.imported.generators, progress)
        self.set_activity(BUILDING)
        if counts is not None:
            self.status.set_counts_resets(reset.signature, counts)

    def _prepare_env(self) -> bool:
        """Build the env and run earlier resets. Return whether to become a template."""
        worker, reset, draws = self.worker, self.worker.reset, self.status.constructor_draws.value
        may_checkpoint = worker.setup is Setup.MAKE_CHECKPOINT
        if reset and may_checkpoint and draws and self.env is None:
            start, generators = partial(self._start_trial, reset), self.imported.generators
            may_checkpoint = not counting.draws_survive_reset(start, reset.arguments, generators)
        seed = reset.arguments.get("seed") if reset and draws else None
        began = time.monotonic()
        self._get_env(seed, reset.entropy if reset else None)
        if worker.setup is Setup.BUILD_ENV:
            why = self._effects.rerun_reason
            if not why and (held := self.fork_obstacle()):
                why = f"leaves {held}"
            seconds = time.monotonic() - began
            if why and worker.is_last_try and seconds > _SLOW_CONSTRUCTOR:
                print(
                    f"The env's constructor {why}, so it runs for each episode, and it takes "
                    f"{seconds:.1f} s. Move the slow part to the import, or use --reuse.",
                    file=sys.stderr,
                )
            return not why
        if reset is None:
            return False
        self._run_earlier_resets(reset, worker.catch_up or reset.prerequisites)
        # A random name may be that of something remote, which all the forks would share.
        may_name_remote = self._effects.rerun_reason and auditor().connected
        is_private = self._effects.is_single_use or may_name_remote
        return may_checkpoint and not (is_private or self.fork_obstacle())

    def _start_trial(self, reset: Reset, seed: int | None = None) -> Instance:
        """Return an env that is ready for the reset, in a throwaway fork of this process."""
        self.loop.after_fork()
        self.imported.disk.add_layer(is_trial=True)
        self.set_activity(BUILDING)
        env = self._get_env(seed, None)
        self._run_earlier_resets(reset, reset.prerequisites)
        return env

    def _get_env(self, seed: object, entropy: str | None) -> Instance:
        """Seed the generators, and return the template's env or else build one."""
        generators, worker = self.imported.generators, self.worker
        caller = worker.caller if worker.is_session else None
        generators.begin(seed, entropy)
        if self.env is not None:
            generators.reseed()
            if caller:
                self.env.set_caller(caller, check=worker.reset is None)  # once for each session
            return self.env
        factory = self.factory = self.imported.factory()
        with construction.watch(generators, self.imported.disk.may_write) as self._effects:
            self.env = factory.build(self.loop, caller)
        if self._effects.depends_on_seed:
            self.status.constructor_draws.value = True
        return self.env

    def _run_earlier_resets(self, reset: Reset, earlier: list[Arguments]) -> None:
        """Run the resets that must come before `reset`, without playing their episodes."""
        assert self.env is not None
        for offset, arguments in enumerate(earlier, -len(earlier)):
            self._restart_step_timer()
            self.imported.generators.before_reset(self.seed_for(reset, arguments, offset))
            with suppress(Exception):  # that reset's own episode reports the error
                self.env.reset(arguments)

    def _restart_step_timer(self) -> None:
        self.status.activity[self.worker.slot] += 2
