"""Episodes for `AsyncGRPOTrainer`, played in its rollout process."""

import dataclasses
import itertools
from contextlib import AsyncExitStack
from typing import Any, ClassVar

from trl.trainer.async_grpo_trainer import AsyncRolloutLoop, Rollout, TurnRecord

from rollout_transports.errors import UsageError

from ...agents.tokens import decisions
from ...episodes.episode import Decision, Episode
from ...episodes.group import Assembler, has_failed
from ...episodes.player import Job
from . import shim
from .chat import ChatTokens
from .prompts import Messages, seeded
from .rollout_func import Rollouts


class RolloutLoop(AsyncRolloutLoop):
    """Subclass it at module level with `env = Rollouts(...)`, and make that the `loop_cls`."""

    env: ClassVar[Rollouts]

    async def setup(self) -> None:
        env = getattr(self, "env", None)
        if not isinstance(env, Rollouts):
            raise UsageError(f"{type(self).__name__} names no env; give it `env = Rollouts(...)`")
        if self.tools:
            raise UsageError("a RolloutLoop plays whole episodes; drop the trainer's `tools`")
        tokens = ChatTokens(self.tokenizer, self.eos_token_ids, self.chat_template_kwargs)
        async with AsyncExitStack() as stack:  # trl calls close only if setup succeeds
            pool = await stack.enter_async_context(env._pool())
            instructions = await env._instructions_for(pool)
            self._policy = env._policy(pool, tokens, self._turn, instructions, env._max_tokens)
            self._player = env._player(pool, self._policy, env._restarts)
            self._referee = env._referee(pool)
            self._groups = Assembler(self.config.num_generations, pool.adapter.volatile)
            self._started = itertools.count()
            self._opened = stack.pop_all()

    async def close(self) -> None:
        await self._opened.aclose()

    async def generate_one(self, prompt: Messages, tools: list[Any], group_id: int = 0) -> Rollout:
        task = seeded(self.env._task(prompt), self.config.seed, group_id, prompt)
        sample = next(self._started) % self.config.num_generations  # a group starts all in a row
        self._policy.prompts[group_id] = prompt
        episode = await self._player.play(Job(task, group_id, sample))
        if self._groups.add(episode):
            del self._policy.prompts[group_id]
        self._referee.judge(episode)
        shim.push_metrics(self, self._referee.metrics([episode], suffix="_count"))
        if has_failed(episode):
            return Rollout([{"role": "assistant", "content": ""}], [], [])
        turns = [_record(decision) for decision in decisions(episode)]
        written = [token for turn in turns for token in turn.output_ids]
        return Rollout(self._messages(episode), written, turns, reward=episode.reward)

    def compute_advantages(self, group: Any) -> Any:
        """Takes failed episodes out of the baseline, whatever the reward functions gave them."""
        for row, written in enumerate(group.completions_ids):
            if not written and group.rollout_rewards[row] is None:
                group.rewards[row] = float("nan")
        return super().compute_advantages(group)

    async def _turn(self, prompt_ids: list[int]) -> Decision:
        version = self.model_version
        record = await self.generate_one_turn(prompt_ids)
        return Decision(
            None, completion_ids=record.output_ids, policy_version=version, info={"record": record}
        )

    def _messages(self, episode: Episode) -> Messages:
        """The conversation after the prompt, which ends on the model's last turn."""
        render, messages = self._player.pool.adapter.render, []
        for number, decision in enumerate(decisions(episode)):
            if number:
                seen = episode.steps[number - 1].observation
                messages.append({"role": "user", "content": render(seen)})
            messages.append({"role": "assistant", "content": decision.info["text"]})
        return messages


def _record(decision: Decision) -> TurnRecord:
    """The sampler's own record, cut to what the token budget kept."""
    record: TurnRecord = decision.info["record"]
    kept = len(decision.completion_ids or ())
    cut = {
        name: value[:kept]
        for name, value in vars(record).items()
        if name.startswith("output_") and value is not None
    }
    return dataclasses.replace(record, **cut)
