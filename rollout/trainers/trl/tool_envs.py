"""The env as tools, for `GRPOTrainer`'s `environment_factory`."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

import anyio

from rollout_envs.adapters.adapter import action_schema
from rollout_transports.concurrency import side_by_side
from rollout_transports.errors import PoolTimeout, UsageError

from ...agents.action_spec import Briefing, briefing_for
from ...agents.actions import looks_like_a_call
from ...agents.presenter import require_some_text
from ...episodes.driven import Driven
from ...episodes.episode import Answered, Decision, EndEpisode, Episode, Job, Step
from ...episodes.policy import EnvInfo
from ...episodes.rules import is_left_out, training_reward
from ...episodes.runner import PoolRunner
from ...pool.pool import Pool
from ...pool.targets import Targets
from ..bridge import Connection, Hook, connected
from ..prompts import dataset, task_in
from . import shim
from .batches import Batches
from .tool_methods import tools_in

_OVER = "The episode is over."
_GIVE_AN_ADAPTER = "give an adapter whose `render` shows what the model may see"


def _task_in_row(row: Mapping[str, Any]) -> Mapping[str, Any]:
    trls_own = ("prompt", "environment")
    columns = {key: row[key] for key in row if key not in trls_own and row[key] is not None}
    return task_in(row.get("prompt", "")) or columns


class ToolEnvs(Hook):
    """Pass it as `environment_factory`. It scores its episodes, so no reward function is needed.

    The tools are an MCP env's own, or one for each model of a union, or else one `act` with the
    action's fields. `task` maps a dataset row to reset arguments; by default they are what
    `dataset` put in the prompt, or else the other columns. The other options, and the errors, are
    those of `Rollouts`.
    """

    def __init__(
        self,
        endpoints: Targets,
        *,
        task: Callable[[Mapping[str, Any]], Mapping[str, Any]] = _task_in_row,
        **options: Any,
    ) -> None:
        # No restarts: trl will already have shown the model the first attempt.
        super().__init__(endpoints, 0, task=task, **options)

    dataset = staticmethod(dataset)

    def __call__(self) -> "ToolEnv":
        if (trainer := shim.calling_trainer()) is None:
            raise UsageError(
                "this is an environment_factory for GRPOTrainer; the async one takes a RolloutLoop"
            )
        if self._met is None or self._met.trainer is not trainer:
            connection = connected(self)
            self._met = _Batch(self, trainer, connection.thread.run(_briefing, connection.pool))
        batch: _Batch = self._met
        return batch.kind(batch)


class ToolEnv:
    """One row's env. trl turns each public method into a tool, so there are no others."""

    def __init__(self, batch: "_Batch") -> None:
        self._batch = batch
        self._driven = Driven[Episode]()  # a runner plays it, with a policy that waits for a call
        self._driven.question = Episode({})
        self._one_call = asyncio.Lock()  # a model may make several in one turn

    @property
    def episode(self) -> Episode:
        """For reward functions, which get these objects as `environments`. It is scored by then."""
        return self._driven.result or self._driven.question

    def reset(self, /, **row: Any) -> str:
        self._batch.reset_all()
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
            run = connected(self._batch.hook).thread.run
            limiter = anyio.CapacityLimiter(1)
            steps, over = await anyio.to_thread.run_sync(run, self._step, action, limiter=limiter)
            texts = [self._batch.render(step.observation) for step in steps]
        except Exception as error:
            self._batch.error = self._batch.error or error
            return _OVER
        return "\n\n".join(texts + [_OVER] * over)

    async def _step(self, action: Any) -> tuple[list[Step], bool]:
        """The step that the action made, if any, and whether the episode is over."""
        async with self._one_call:
            before = len(self.episode.steps)
            await self._driven.answer(action)
            return self.episode.steps[before:], self._driven.result is not None


class _Batch(Batches):
    """The envs of one trainer, of which a whole batch is in play at once."""

    def __init__(self, envs: ToolEnvs, trainer: Any, briefing: Briefing) -> None:
        super().__init__(envs, trainer)
        self._briefing = briefing
        tools = tools_in(briefing)
        methods = {name: tool.method(name, ToolEnv._act) for name, tool in tools.items()}
        self.kind: type[ToolEnv] = type("env", (ToolEnv,), methods)
        self._schemas = {name: tool.schema(name) for name, tool in tools.items()}
        self.error: Exception | None = None  # the first that a tool call of this batch met
        self._rows: list[dict[str, Any]] = []
        self._playing: dict[ToolEnv, Job] = {}
        self.render = briefing.adapter.render
        shim.around_tool_batches(trainer, self._expect, self._failed)
        shim.around_rewards(trainer, self._finish, self._settle)

    def reset_all(self) -> None:
        """The first call of a batch resets all of its envs together."""
        rows, self._rows = self._rows, []
        if not rows:
            return
        connection = connected(self.hook)
        self.begin()
        for index, (env, row) in enumerate(zip(self.trainer.environments, rows, strict=True)):
            if type(env) is self.kind:
                task, env._driven = connection.task_for(row), Driven()
                self._playing[env] = self.job(index, len(rows), task, row.get("prompt"))
        connection.thread.run(_start_all, connection, self._playing)
        for first in filter(None, (env.episode.first for env in self._playing)):
            require_some_text(first.observation, self._briefing.adapter, _GIVE_AN_ADAPTER)

    def _finish(self, completions: list[Any], ids: list[list[int]]) -> None:
        """End and score all of the batch's episodes."""
        if self.error is not None:
            self._abandon()
            raise self.error
        if self._playing:
            connection = connected(self.hook)
            for env, said, written in zip(self.trainer.environments, completions, ids, strict=True):
                if type(env) is self.kind:
                    connection.thread.run(env._step, self._ending(said[-1], written))
            episodes, jobs = [each.episode for each in self._playing], [*self._playing.values()]
            self._playing = {}
            connection.thread.run(side_by_side, map(connection.scoring.apply, episodes))
            self.end(jobs, episodes)

    def _ending(self, last: Mapping[str, Any], written: list[int]) -> EndEpisode:
        """An answer, or a forfeit if trl cut the chat short or the reply is empty or malformed."""
        is_whole = bool(written) and written[-1] in self.trainer.eos_token_ids
        is_plain = last.get("role") == "assistant" and not last.get("tool_calls")
        text = (last.get("content") or "").strip()
        if is_whole and is_plain and text and not looks_like_a_call(text, self._schemas):
            return Answered(text, Decision(None, info={"text": text}))
        return EndEpisode("the model gave neither a tool call nor an answer", Decision(None))

    def _settle(self, rows: object, completions: object, rewards: Any) -> Any:
        connection = connected(self.hook)
        connection.has_tools = self._briefing.tools is not None
        connection.reads_answers |= len(self.trainer.reward_funcs) > 1
        return self.settle(rewards, self._episodes())

    def _abandon(self) -> None:
        while self._playing:
            connected(self.hook).thread.run(self._playing.popitem()[0]._driven.aclose)

    def _expect(self, rows: list[dict[str, Any]]) -> None:
        self._abandon()  # a batch that was interrupted
        self._rows, self.error = rows, None
        shim.show_tools(self.trainer, self.kind, self._schemas)  # trl has listed them by now

    def _episodes(self) -> list[Episode | None]:
        return [e.episode if type(e) is self.kind else None for e in self.trainer.environments]

    def _failed(self) -> list[bool]:
        return [each is not None and is_left_out(each) for each in self._episodes()]


async def _start_all(connection: Connection, jobs: Mapping[ToolEnv, Job]) -> None:
    await _make_room(connection.pool, len(jobs))
    starts = [
        env._driven.start(PoolRunner(connection.pool, env._driven.ask, connection.rules).play(job))
        for env, job in jobs.items()
    ]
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


async def _briefing(pool: Pool) -> Briefing:
    async def schema() -> dict[str, Any] | None:
        known = action_schema(pool.adapter, None).get("properties")
        return None if known else await pool.schema()

    return await briefing_for(EnvInfo(pool.adapter, schema, pool), pool.adapter, {})
