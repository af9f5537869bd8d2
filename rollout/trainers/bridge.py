"""The base of every language-model trainer's bridge: its options, and its lazy connection."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Self

from rollout_transports.errors import UsageError

from ..agents.action_spec import ActionSpec
from ..agents.harness.harness import Harness
from ..agents.harness.launcher import AgentLauncher, check_agent
from ..agents.templates import compile_template
from ..collection.mix import Mix
from ..episodes.fork_choice import NO_HARNESS
from ..options import (
    EnvOptions,
    GroupOptions,
    HarnessOptions,
    ModelOptions,
    PlayOptions,
    accepts,
    split_keywords,
)
from ..pool.context import PoolStats
from ..pool.pool import Pool
from ..pool.sync import SyncPool
from ..pool.targets import Targets
from .connection import BridgeOptions, Connection, ConnectionSettings

_connecting = threading.Lock()


OPTIONS = BridgeOptions, EnvOptions, PlayOptions, ModelOptions, HarnessOptions
"""The models of a bridge's keywords. A name that two of them have goes to the first."""
UNSUPPORTED = {
    **dict.fromkeys(
        ("temperature", "top_p", "seed", "logprobs", "token_ids", "extra_body", "tokenizer"),
        "the trainer does the sampling, so set that in the trainer's own config",
    ),
    **dict.fromkeys(
        (
            *("api", "provider", "max_tokens_field", "api_key_env", "api_key_header"),
            *("concurrency", "requests_per_minute", "tokens_per_minute", "timeout"),
            *("price", "max_cost"),
        ),
        "it is for a model server, and here the trainer runs the model",
    ),
    **dict.fromkeys(
        GroupOptions.model_fields.keys() - {"out", "keep", "tree", "credit", "group_score"},
        "the trainer forms the groups and spreads the work, so use its own settings",
    ),
    "run_tokens": "the trainer decides when to stop, so limit its steps",
}
"""The options that a trainer cannot honour, each with the reason. A bridge may have its own."""


class DatasetMethod(staticmethod):  # type: ignore[type-arg]
    """A static method whose `meta` argument, when it is called on a bridge, is that bridge's."""

    def __get__(self, bridge: Any, owner: type | None = None) -> Any:
        return self.__func__ if bridge is None else partial(self.__func__, meta=bridge.meta)


class Bridge:
    """An env, or a `Mix` of envs, with the options that a trainer plays it under.

    It pickles, and connects when it is first used. Leave its `with` block or call `close`.
    """

    _unsupported: ClassVar[Mapping[str, str]] = UNSUPPORTED
    _trainer_state: Any = None
    """What a subclass keeps about its trainer. Like the connection, it is not pickled."""

    @accepts(*OPTIONS, without=UNSUPPORTED)
    def __init__(self, endpoints: Targets | Mix, **options: Any) -> None:
        if not callable(options.get("task", dict)):
            raise UsageError("task is a function; for a list of tasks, use dataset")
        self._refuse_unsupported(options)
        own, env, play, model, harness = split_keywords(options, *OPTIONS)
        model, launcher = self._harness_of(harness, model)
        if launcher and own.tree:
            raise UsageError(NO_HARNESS)
        compile_template(model.template)
        if "restarts" in self._unsupported:
            play = play.replace(restarts=0)
        if isinstance(endpoints, Mix):
            if stray := [*env.given(), *own.given().keys() & {"size"}]:
                raise UsageError(f"each env of a Mix has its own pool; give {stray[0]} to that")
            envs = self._envs_of(endpoints, play)
        else:  # the arguments as given, since an adapter's name pickles and the adapter may not
            envs = {"": (partial(Pool, endpoints, size=own.size, **env.given()), play)}
        self.settings = ConnectionSettings(envs, model, own, launcher)
        self.meta = play.meta
        self._connection: Connection | None = None
        Connection(self.settings)  # so that bad settings fail now, and not once a model has loaded

    def connect(self) -> Connection:
        """Return the connection, which the first call opens on a thread of its own."""
        with _connecting:
            if self._connection is None:
                self._connection = Connection(self.settings).open_on_thread()
            return self._connection

    def stats(self) -> PoolStats:
        """Return what its pools have counted since it connected."""
        return self._connection.stats() if self._connection else PoolStats()

    def close(self) -> None:
        """Free every session. Using it again connects again."""
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_connection": None, "_trainer_state": None}

    def _refuse_unsupported(self, options: Mapping[str, Any]) -> None:
        for name in filter(self._unsupported.__contains__, options):
            raise UsageError(f"{type(self).__name__} cannot take {name}: {self._unsupported[name]}")

    def _harness_of(
        self, given: HarnessOptions, options: ModelOptions
    ) -> tuple[ModelOptions, Callable[[ActionSpec], AgentLauncher] | None]:
        """Return the model's options, and what makes an env's launcher if there is an agent.

        A `Harness` adds its options, less those for its server and its sampling.
        """
        agent, name, folder = given.agent(), "policy", None
        if agent is None:
            return options, None
        if isinstance(agent, Harness):
            own = {key: it for key, it in agent.options.changed().items() if key not in UNSUPPORTED}
            self._refuse_unsupported(own)
            options = ModelOptions(**own | options.given())
            name, folder, agent = agent.model, agent.relative_to, agent.agent
        check_agent(agent, options)
        # A function's name pickles, and one that was loaded from a file may not.
        named = given if isinstance(given.harness, str) else None
        return options, partial(_launcher, named or agent, name, options, relative_to=folder)

    def _envs_of(self, mix: Mix, play: PlayOptions) -> dict[str, Any]:
        """Return each member's settings. Its pool is copied, to be opened by the trainer."""
        envs, makers = {}, dict[Pool, Callable[[], Pool]]()
        for name, member in mix.members.items():
            self._refuse_unsupported(member.options)
            pool = member.pool.inner if isinstance(member.pool, SyncPool) else member.pool
            makers.setdefault(pool, partial(Pool.from_settings, pool.context.settings))
            envs[name] = makers[pool], play.replace(**member.options)
        return envs


def _launcher(agent: Any, *arguments: Any, **options: Any) -> AgentLauncher:
    found = agent.agent() if isinstance(agent, HarnessOptions) else agent
    return AgentLauncher(
        found.agent if isinstance(found, Harness) else found, *arguments, **options
    )
