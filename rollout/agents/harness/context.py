"""What a harness gives to an agent that is a function."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rollout_transports.errors import UsageError
from rollout_transports.messages import StepResult

from ...episodes.episode import Episode, Turn
from ...episodes.group import copy_task
from ...options import ModelOptions
from ..action_spec import ActionSpec
from ..actions import ActionFormat
from ..presenter import Presenter

if TYPE_CHECKING:
    from .proxy import Addresses


class EnvText:
    """How one env's observations and actions are written as text, the same for every episode."""

    def __init__(self, spec: ActionSpec, options: ModelOptions) -> None:
        self.spec, self.presenter = spec, Presenter(spec.adapter, options)
        self.actions = ActionFormat(spec, options, native_tools=False)
        given = options.instructions
        self.instructions = self.actions.instructions() if given is None else given


class AgentContext:
    """One episode, as the agent of a `Harness` sees it. The harness makes it.

    Attributes:
        task: The arguments of the reset, without the `meta` columns.
        prompt: The messages of a trainer's dataset row. It is empty anywhere else.
        instructions: The text that tells a model how to write an action.
        tools: The env's tools, in OpenAI's form. It is empty if the env has none.
        model: The name of the model.
        base_url: The address for an OpenAI or an Anthropic client, in this episode alone.
        api_key: The key for that address. It is not the provider's.
        mcp_url: The address at which the env's actions are MCP tools.
        done: Whether the episode takes no more steps.
    """

    def __init__(
        self,
        episode: Episode,
        env: EnvText,
        prompt: Sequence[Mapping[str, Any]],
        model: str,
        addresses: "Addresses",
        step: Callable[[Any], Coroutine[Any, Any, StepResult]],
    ) -> None:
        self.task = copy_task(episode.task)
        self.prompt: list[dict[str, Any]] = list(map(copy_task, prompt))
        self.instructions = env.instructions
        self.tools: list[dict[str, Any]] = list(map(copy_task, env.spec.tools or ()))
        self.model, self.base_url = model, addresses.base_url
        self.api_key, self.mcp_url = addresses.api_key, addresses.mcp_url
        self.done = False
        self._episode, self._env, self._step = episode, env, step
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()

    @property
    def observation(self) -> Any:
        """The latest observation."""
        return self._episode.observation

    @property
    def text(self) -> str:
        """The latest observation, as the text that a `ModelPolicy` would show its model."""
        return self._env.presenter.show_step(self._episode, len(self._episode.steps))[0]

    @property
    def images(self) -> list[str]:
        """The images in the latest observation as data URLs, if the option `images` is set."""
        return self._env.presenter.show_step(self._episode, len(self._episode.steps))[1]

    def parse(self, reply: str | None) -> Any:
        """Return the action in a model's `reply` to the `instructions`.

        Raises:
            InvalidAction: It holds no action. Unless that is caught, the episode is a forfeit.
            EndEpisode: The env has tools and the reply calls none, so it is the final answer.
        """
        return self._env.actions.read(Turn(text=reply or ""))

    def step(self, action: Any) -> Any:
        """Play `action`, and return the `StepResult`. Await it in an async agent.

        On any thread but the job's own it blocks. Steps are played one at a time, in order.

        Raises:
            InvalidAction: The env refused the action, and `reprompts` allows another try.
            UsageError: The episode is over.
        """
        if threading.get_ident() == self._loop_thread:
            return self._step(action)
        return asyncio.run_coroutine_threadsafe(self._step(action), self._loop).result()

    def detach(self) -> None:
        """Refuse further steps. This also ends a cycle that would keep the episode in memory."""
        self._step = _refuse_step

    def __repr__(self) -> str:
        return f"AgentContext(model={self.model!r}, base_url={self.base_url!r}, done={self.done})"


async def _refuse_step(action: Any) -> StepResult:
    await asyncio.sleep(0)  # or an agent that retries for ever would block the loop
    raise UsageError("the episode is over, so no more steps can be taken")
