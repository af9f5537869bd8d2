"""Builds the agent for evaluation and for every trainer, so that all use the same prompt."""

from collections.abc import Mapping
from typing import Any

from rollout_envs.adapters.adapter import Adapter

from ..episodes.policy import EnvInfo
from ..models.server import ModelServer
from ..options import ModelOptions
from .action_spec import ActionSpec, fetch_action_spec
from .actions import ActionFormat
from .agent import Agent, Model
from .chat import ChatBuilder, Messages, opening_messages
from .chat_tokens import ChatTokenizer
from .presenter import Presenter
from .served_model import ServedModel, ServedSampler
from .token_model import Sampler, TokenModel


async def action_spec_for(
    options: ModelOptions,
    env: EnvInfo,
    adapter: Adapter,
    task: Mapping[str, Any],
    *,
    has_prompt: bool = False,
) -> ActionSpec:
    """Fetch as much about the env's actions as an agent with these options needs.

    Raises `CannotPlay` if nothing would tell the model how to act: not the env, not the options,
    and not a prompt from a trainer's dataset.
    """
    needs_schema = options.instructions is None or options.plain_text or options.structured
    spec = await fetch_action_spec(env, adapter, task, needs_schema=needs_schema)
    if options.instructions is None and not (options.system or options.template or has_prompt):
        spec.require_known()
    return spec


class AgentBuilder:
    """Makes agents for one env and one set of options. They differ only in who generates.

    Raises `UsageError` if the options do not suit the env's actions.
    """

    def __init__(
        self, options: ModelOptions, spec: ActionSpec, tokenizer: ChatTokenizer | None
    ) -> None:
        # With token ids we read tool calls ourselves, and a schema holds only for plain JSON.
        can_call = tokenizer is None or (tokenizer.reads_tool_calls and not options.structured)
        self.actions = ActionFormat(spec, options, native_tools=options.native_tools and can_call)
        given = options.instructions
        self._instructions = self.actions.instructions() if given is None else given
        self._options, self._presenter = options, Presenter(spec.adapter, options)
        self._tokenizer = tokenizer and tokenizer.with_tools(self.actions.tools)

    def for_server(self, server: ModelServer) -> Agent:
        """Return an agent that sends a server messages, or token ids if there is a tokenizer."""
        if self._tokenizer is not None:
            return self.for_sampler(ServedSampler(server, self._options, self._tokenizer), [])
        tools, schema = self.actions.tools, self.actions.schema
        model = ServedModel(server, tools=tools, schema=schema, must_call=self._options.structured)
        return self._agent(model, [], None)

    def for_sampler(
        self, sampler: Sampler, prompt: Messages, row_tokens: int | None = None
    ) -> Agent:
        """Return an agent that sends token ids to `sampler`.

        `prompt` is the messages of a row of a trainer's dataset, and `row_tokens` the most tokens
        that the trainer can hold after the first prompt.
        """
        assert self._tokenizer is not None
        model = TokenModel(self._tokenizer, sampler, self._options, self.actions.schema)
        return self._agent(model, prompt, row_tokens)

    def _agent(self, model: Model, prompt: Messages, row_tokens: int | None) -> Agent:
        opening = opening_messages(self._options, self._instructions, prompt)
        chats = ChatBuilder(opening, self._presenter, self._options.history)
        budget = self._options.episode_tokens or row_tokens
        return Agent(model, chats, self.actions, self._options, budget)
