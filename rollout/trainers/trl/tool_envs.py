"""Offers an env to the model as tools, through `GRPOTrainer`'s `environment_factory`."""

import asyncio
import importlib
from collections.abc import Mapping
from typing import Any

import anyio

from rollout_envs.adapters.adapter import action_schema
from rollout_transports.concurrency import run_concurrently
from rollout_transports.errors import PoolTimeout, UsageError

from ...agents.action_spec import ActionSpec, fetch_action_spec
from ...agents.actions import CALL_TOOLS_OR_ANSWER, looks_like_a_call
from ...agents.chat import opening_messages
from ...agents.images import open_image
from ...agents.presenter import Content, Presenter
from ...collection.mix import Mix
from ...episodes.episode import Answered, Decision, EndEpisode, Episode, Step
from ...episodes.policy import EnvInfo
from ...episodes.rules import is_left_out, training_reward
from ...episodes.runner import PoolRunner
from ...episodes.stepwise import StepwiseEpisode
from ...options import accepts
from ...pool.pool import Pool
from ...pool.targets import Targets
from ..bridge import OPTIONS, UNSUPPORTED, Bridge, DatasetMethod
from ..connection import PromptJob
from ..prompts import dataset, messages_of, task_in
from . import shim
from .batches import Batches, groups_of
from .tool_methods import tools_in

_OVER = "The episode is over."
_UNSUPPORTED = UNSUPPORTED | dict.fromkeys(
    (
        *("history", "thinking", "plain_text", "structured", "max_chars", "native_tools"),
        *("reprompts", "restarts", "max_tokens", "episode_tokens", "context_tokens"),
    ),
    "trl runs the chat of an environment_factory itself; use Rollouts",
)
_UNSUPPORTED |= dict.fromkeys(
    ("harness", "harness_command", "agent_timeout", "agent_env"),
    "a harness has its own loop, and trl runs that of an environment_factory; use Rollouts",
)
_UNSUPPORTED |= dict.fromkeys(
    ("tree", "credit"),
    "trl plays each of these episodes itself, and does not say which tokens made which step; "
    "use Rollouts",
)
_UNSUPPORTED["policy_timeout"] = (
    "trl reports an answer only when the whole batch has ended, so the quickest episodes would "
    "time out; use Rollouts"
)


def _task_in_row(row: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the task that `dataset` stored in the prompt, or else the row's other columns."""
    reserved = ("prompt", "environment")
    columns = {key: row[key] for key in row if key not in reserved and row[key] is not None}
    return task_in(row.get("prompt", "")) or columns


class ToolEnvs(Bridge):
    """An env as tools, to pass as `environment_factory`. It needs no reward function.

    The tools are an MCP env's own, or one for each model of a union, or else one `act` with the
    action's fields.

    Args:
        endpoints: As for `Pool`.
        task: Maps a dataset's row to reset arguments. By default they are what `dataset` stored in
            the prompt, or else the other columns.
        **options: As for `Rollouts`, less those for the turns, which trl takes itself. A
            `template` applies to the first observation, since the rest are tools' results. With
            `images`, a vision model is shown the pictures in both.

    Raises:
        UsageError: An argument is bad.
    """

    _unsupported = _UNSUPPORTED

    @accepts(*OPTIONS, without=_UNSUPPORTED)
    def __init__(self, endpoints: Targets, *, task: Any = _task_in_row, **options: Any) -> None:
        if isinstance(endpoints, Mix):
            raise UsageError(
                "ToolEnvs has the tools of one env; give trl a dict of ToolEnvs and a dataset with "
                "an environment column, or give the Mix to Rollouts"
            )
        super().__init__(endpoints, task=task, **options)

    dataset = DatasetMethod(dataset)

    def __call__(self) -> "ToolEnv":
        if (trainer := shim.calling_trainer()) is None:
            raise UsageError(
                "this is an environment_factory for GRPOTrainer; the async one takes a RolloutLoop"
            )
        if self._trainer_state is None or self._trainer_state.trainer is not trainer:
            connection = self.connect()
            spec = connection.thread.run(_action_spec, connection.envs[""].pool)
            self._trainer_state = _ToolBatches(self, trainer, spec)
        batches: _ToolBatches = self._trainer_state
        return batches.env_type(batches)


class ToolEnv:
    """The env of one row. trl makes a tool of each public method, so helpers must be private."""

    def __init__(self, batch: "_ToolBatches") -> None:
        self._batch = batch
        self._stepwise = StepwiseEpisode[Episode]()  # its policy waits for the model's next call
        self._stepwise.question = Episode({})
        self._one_call = asyncio.Lock()  # a model may make several in one turn

    @property
    def episode(self) -> Episode:
        """The row's episode. It is scored by the time a reward function gets `environments`."""
        return self._stepwise.result or self._stepwise.question

    def reset(self, /, **row: Any) -> Content:
        self._batch.reset_all()
        shown = self._batch.presenter.user_turn(self.episode, 0) if self.episode.first else _OVER
        gap = "\n\n" if row.get("prompt", [{}])[-1].get("content") else ""
        if isinstance(shown, str):
            return gap + shown
        text, *images = shown
        return _content(gap + text["text"], [each["image_url"]["url"] for each in images])

    def get_reward(self) -> float | None:
        return training_reward(self.episode)

    async def _act(self, action: Any) -> Content:
        # A failure is kept for _finish: trl would show an exception to the model, and train on.
        if self._batch.error is not None:
            return _OVER
        try:
            run = self._batch.bridge.connect().thread.run
            limiter = anyio.CapacityLimiter(1)
            steps, over = await anyio.to_thread.run_sync(run, self._step, action, limiter=limiter)
            text, images = self._batch.presenter.show(steps[0].observation) if steps else ("", [])
            return _content("\n\n".join([text] * len(steps) + [_OVER] * over), images)
        except Exception as error:
            self._batch.error = self._batch.error or error
            return _OVER

    async def _ask(self, episode: Episode) -> Any:
        """Wait for the model's next call. An image that cannot be read fails just this episode."""
        if self._batch.bridge.settings.model.images:
            for url in self._batch.presenter.show(episode.observation)[1]:
                open_image(url)
        return await self._stepwise.ask(episode)

    async def _step(self, action: Any) -> tuple[list[Step], bool]:
        """Play an action. Return the step that it made, if any, and whether the episode is over."""
        async with self._one_call:
            before = len(self.episode.steps)
            await self._stepwise.answer(action)
            return self.episode.steps[before:], self._stepwise.result is not None


class _ToolBatches(Batches):
    """Starts and ends the episodes of one trainer's batches. A whole batch is in play at once."""

    def __init__(self, envs: ToolEnvs, trainer: Any, spec: ActionSpec) -> None:
        super().__init__(envs, trainer)
        self._has_tools, tools = spec.tools is not None, tools_in(spec)
        methods = {name: tool.method(name, ToolEnv._act) for name, tool in tools.items()}
        self.env_type: type[ToolEnv] = type("env", (ToolEnv,), methods)
        self.presenter = Presenter(spec.adapter, envs.settings.model)
        self._schemas = {name: tool.schema(name) for name, tool in tools.items()}
        self.error: Exception | None = None  # the first that a tool call of this batch met
        self._unstarted: shim.Rows = []
        self._playing: dict[ToolEnv, PromptJob] = {}
        shim.around_tool_batches(trainer, self._prepare, self._failed)
        shim.around_rewards(trainer, self._finish, self._after_rewards)

    def reset_all(self) -> None:
        """Reset all the batch's envs together, at the first call. trl resets one at a time."""
        rows, self._unstarted = self._unstarted, []
        if not rows:
            return
        self.begin(len(rows))
        for index, (env, row) in enumerate(zip(self.trainer.environments, rows, strict=True)):
            if type(env) is self.env_type:
                task, env._stepwise = self.bridge.settings.bridge.task(row), StepwiseEpisode()
                self._playing[env] = self.job(index, row.get("prompt", ""), row, task)
        self.bridge.connect().thread.run(_start_all, self._playing)

    def _prepare(self, rows: shim.Rows) -> shim.Rows:
        """Keep a new batch's rows for `reset_all`, and return them with the system message."""
        self._abandon()  # a batch that was interrupted
        self._unstarted, self.error = rows, None
        shim.show_tools(self.trainer, self.env_type, self._schemas)  # trl has listed them by now
        options = self.bridge.settings.model
        if options.images and not hasattr(self.trainer.processing_class, "image_processor"):
            raise UsageError("images need a vision model and its processor; leave out images")
        text = CALL_TOOLS_OR_ANSWER if options.instructions is None else options.instructions
        return [
            {**row, "prompt": opening_messages(options, text, messages_of(row.get("prompt", "")))}
            if shim.env_type_of(self.trainer, row) is self.env_type
            else row
            for row in rows
        ]

    def _finish(self, completions: list[Any], ids: list[list[int]]) -> None:
        """End and score all of the batch's episodes."""
        if self.error is not None:
            self._abandon()
            raise self.error
        if self._playing:
            run = self.bridge.connect().thread.run
            for env, chat, written in zip(self.trainer.environments, completions, ids, strict=True):
                if type(env) is self.env_type:
                    run(env._step, self._ending(chat[-1], written))
            episodes, jobs = [each.episode for each in self._playing], [*self._playing.values()]
            self._playing = {}
            run(run_concurrently, map(jobs[0].env.scoring.apply, episodes))
            if jobs[0].env.is_scored_in_group(jobs[0].job):
                run(run_concurrently, map(jobs[0].env.score_group, groups_of(jobs, episodes)))
            self.end(jobs, episodes)

    def _ending(self, last: Mapping[str, Any], written: list[int]) -> EndEpisode:
        """Return the model's answer, or a forfeit if its last reply is cut, empty or malformed."""
        is_whole = bool(written) and written[-1] in self.trainer.eos_token_ids
        is_plain = last.get("role") == "assistant" and not last.get("tool_calls")
        text = (last.get("content") or "").strip()
        if is_whole and is_plain and text and not looks_like_a_call(text, self._schemas):
            return Answered(text, Decision(None, info={"text": text}))
        return EndEpisode("the model gave neither a tool call nor an answer", Decision(None))

    def _after_rewards(self, rows: object, completions: object, rewards: Any) -> Any:
        connection = self.bridge.connect()
        connection.envs[""].has_tools = self._has_tools
        connection.note_reward_functions(len(self.trainer.reward_funcs) > 1)
        return self.adjust_rewards(rewards, self._episodes())

    def _abandon(self) -> None:
        while self._playing:
            self.bridge.connect().thread.run(self._playing.popitem()[0]._stepwise.aclose)

    def _episodes(self) -> list[Episode | None]:
        return [e.episode if type(e) is self.env_type else None for e in self.trainer.environments]

    def _failed(self) -> list[bool]:
        return [each is not None and is_left_out(each) for each in self._episodes()]


def _content(text: str, images: list[str]) -> Content:
    """Return text, and any images from their data URLs, as trl takes a message's content."""
    if not images:
        return text
    blocks = [{"type": "image", "image": _image_or_blank(url)} for url in images]
    return [{"type": "text", "text": text}, *blocks]


def _image_or_blank(url: str) -> Any:
    """Open an image. If that fails its episode is over, but trl still needs one for the row."""
    try:
        return open_image(url)
    except Exception:  # PIL raises many kinds
        return importlib.import_module("PIL.Image").new("RGB", (64, 64))


async def _start_all(jobs: Mapping[ToolEnv, PromptJob]) -> None:
    """Play each job up to the point where it waits for the model's first call."""
    env = next(iter(jobs.values())).env
    await _require_room(env.pool, len(jobs))
    starts = [
        each._stepwise.start(PoolRunner(env.pool, each._ask, env.rules).play(job.job))
        for each, job in jobs.items()
    ]
    for error in await asyncio.gather(*starts, return_exceptions=True):
        if error is not None:
            raise error


async def _require_room(pool: Pool, count: int) -> None:
    """Fail now if the batch cannot fit. If it can, its sockets stay open for the resets."""
    try:
        async with pool.sessions(count):
            pass
    except (UsageError, PoolTimeout) as error:
        raise type(error)(
            f"environment_factory keeps all {count} episodes of a batch in play, and "
            f"{error.message}. Rollouts, the rollout_func, queues instead",
            endpoint=error.endpoint,
        ) from None


async def _action_spec(pool: Pool) -> ActionSpec:
    """Fetch the env's actions. The server's schema is not asked for if the adapter has one."""

    async def schema() -> dict[str, Any] | None:
        known = action_schema(pool.adapter, None).get("properties")
        return None if known else await pool.schema()

    return await fetch_action_spec(EnvInfo(pool.adapter, schema, pool), pool.adapter, {})
