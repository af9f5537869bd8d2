"""The env as tools, for `GRPOTrainer`'s `environment_factory`."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import anyio

from rollout_envs.adapter import action_schema
from rollout_envs.tools import CallTool
from rollout_transports.concurrency import side_by_side
from rollout_transports.errors import PoolTimeout, UsageError

from ...agents.agent import list_tools
from ...episodes.episode import Episode, Job
from ...episodes.rules import is_left_out, training_reward
from ...pool.pool import Pool
from ...pool.targets import Targets
from . import shim
from .batches import Batches
from .driven import DrivenEpisode
from .hook import Connection, Hook, connected
from .prompts import task_in
from .tool_methods import tool_method

_OVER = "The episode is over."


def _task_in_row(row: Mapping[str, Any]) -> Mapping[str, Any]:
    trls_own = ("prompt", "environment")
    columns = {key: row[key] for key in row if key not in trls_own and row[key] is not None}
    return task_in(row.get("prompt", "")) or columns


class ToolEnvs(Hook):
    """Pass it as `environment_factory`. It scores its episodes, so no reward function is needed.

    The tools are an MCP env's own, given a `ToolsAdapter`, or else one `act` with the action's
    fields. `task` maps a dataset row to reset arguments; by default they are what `dataset` put in
    the prompt, or else the other columns. The other options, and the errors, are
    those of `Rollouts`.
    """

    def __init__(
        self,
        endpoints: Targets,
        *,
        task: Callable[[Mapping[str, Any]], Mapping[str, Any]] = _task_in_row,
        **options: Any,
    ) -> None:
        if not callable(task):
            raise UsageError("task is a function of the row; for a list of tasks, use dataset")
        # No restarts: trl will already have shown the model the first attempt.
        super().__init__(endpoints, 0, **options)
        self._task = task
        self._batch: _Batch | None = None

    def __call__(self) -> "ToolEnv":
        if (trainer := shim.calling_trainer()) is None:
            raise UsageError(
                "this is an environment_factory for GRPOTrainer; the async one takes a RolloutLoop"
            )
        if self._batch is None or self._batch.trainer is not trainer:
            thread, connection = connected(self)
            methods = thread.run(_tools, connection.pool)
            kind = type("env", (ToolEnv,), {method.__name__: method for method in methods})
            self._batch = _Batch(self, trainer, kind)
        return self._batch.kind(self._batch)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_batch": None}


class ToolEnv:
    """One row's env. trl turns each public method into a tool, so there are no others."""

    def __init__(self, batch: "_Batch") -> None:
        self._batch = batch
        self._driven = DrivenEpisode()

    @property
    def episode(self) -> Episode:
        """For reward functions, which get these objects as `environments`. It is scored by then."""
        return self._driven.episode

    def reset(self, /, **row: Any) -> str:
        self._batch.start()
        first = self.episode.first
        text = self._batch.render(first.observation) if first else _OVER
        content = row.get("prompt", [{}])[-1].get("content")
        return f"\n\n{text}" if content else text

    def get_reward(self) -> float | None:
        return training_reward(self.episode)

    async def _act(self, action: Any) -> str:
        # A failure is kept for _finish: trl would show an exception to the model, and train on.
        if self._batch.error is not None:
            return _OVER
        try:
            run = connected(self._batch.envs)[0].run
            observation, over = await anyio.to_thread.run_sync(
                run, self._driven.act, action, limiter=anyio.CapacityLimiter(1)
            )
            texts = [] if observation is None else [self._batch.render(observation)]
        except Exception as error:
            self._batch.error = self._batch.error or error
            return _OVER
        return "\n\n".join(texts + [_OVER] * over)


class _Batch:
    """The envs of one trainer, of which a whole batch is in play at once."""

    def __init__(self, envs: ToolEnvs, trainer: Any, kind: type[ToolEnv]) -> None:
        self.envs, self.trainer, self.kind = envs, trainer, kind
        self.error: Exception | None = None  # the first that a tool call of this batch met
        self._rows: list[dict[str, Any]] = []
        self._playing: list[DrivenEpisode] = []
        connection = connected(envs)[1]
        self._batches = Batches(trainer, connection.rules)
        self.render = connection.pool.adapter.render
        shim.around_tool_batches(trainer, self._expect, self._failed)
        shim.before_rewards(trainer, self._finish)
        shim.unscore(trainer, self._failed)

    def start(self) -> None:
        """The first call of a batch resets all of its envs together."""
        rows, self._rows = self._rows, []
        if not rows:
            return
        thread, connection = connected(self.envs)
        self._batches.begin()
        jobs = {}
        for index, (env, row) in enumerate(zip(self.trainer.environments, rows, strict=True)):
            if type(env) is self.kind:
                task, env._driven = self.envs._task(row), DrivenEpisode()
                jobs[env._driven] = self._batches.job(index, len(rows), task, row.get("prompt"))
        self._playing = list(jobs)
        thread.run(_start_all, connection, jobs)

    def _finish(self) -> None:
        """End and score all of the batch's episodes."""
        if self.error is not None:
            self._abandon()
            raise self.error
        if self._playing:
            thread, connection = connected(self.envs)
            episodes = [thread.run(each.finish) for each in self._playing]
            self._playing = []
            thread.run(side_by_side, [connection.scoring.apply(each) for each in episodes])
            self._batches.end(episodes, connection)

    def _abandon(self) -> None:
        while self._playing:
            connected(self.envs)[0].run(self._playing.pop().aclose)

    def _expect(self, rows: list[dict[str, Any]]) -> None:
        self._abandon()  # a batch that was interrupted
        self._rows, self.error = rows, None

    def _failed(self, inputs: object) -> list[bool]:
        rows = self.trainer.environments
        return [type(each) is self.kind and is_left_out(each.episode) for each in rows]


async def _start_all(connection: Connection, jobs: Mapping[DrivenEpisode, Job]) -> None:
    await _make_room(connection.pool, len(jobs))
    starts = (driven.start(connection, job) for driven, job in jobs.items())
    for error in await asyncio.gather(*starts, return_exceptions=True):
        if error is not None:
            raise error


async def _make_room(pool: Pool, count: int) -> None:
    """Fail now if the batch cannot fit. Else its sockets stay open for the resets that follow."""
    try:
        async with pool.sessions(count):
            pass
    except (UsageError, PoolTimeout) as error:
        raise type(error)(
            f"environment_factory keeps all {count} episodes of a batch in play, and "
            f"{error.message}. Rollouts, the rollout_func, queues instead",
            endpoint=error.endpoint,
        ) from None


async def _tools(pool: Pool) -> list[Callable[..., Any]]:
    if listing := await list_tools(pool, {}):
        if not listing.tools:
            raise UsageError("the env lists no tools; check that it is an MCP env")
        return [
            tool_method(tool.name, tool.description, tool.input_schema, partial(_call, tool.name))
            for tool in listing.tools
        ]
    action = action_schema(pool.adapter, None) or action_schema(pool.adapter, await pool.schema())
    if not action.get("properties"):
        raise UsageError("the env's action has no known fields; give an adapter with action_model")
    about = action.get("description") or "Take one action in the environment."
    return [tool_method("act", about, action, ToolEnv._act)]


async def _call(name: str, env: ToolEnv, arguments: dict[str, Any]) -> str:
    return await env._act(CallTool(tool_name=name, arguments=arguments))
