"""A `RolloutLoop` for trl's real rollout process, which imports it by name."""

import os

from trl.trainer.async_grpo_trainer import TurnRecord

from rollout.trainers.trl import RolloutLoop, Rollouts
from rollout_envs.builtin.cue import ANSWERS
from tests.support.cue import ADAPTER
from tests.support.trl_rigs import cues_in


class ScriptedLoop(RolloutLoop):
    """Of each four episodes, the first is right throughout, two are wrong and the last crashes."""

    env = Rollouts(os.environ["CUE_URL"], adapter=ADAPTER, instructions="", size=1)
    episodes = 0

    async def _init_kv_cap(self):
        """There is no vLLM server to ask."""

    async def _control_loop(self, stop_event):
        """Nor to poll."""

    async def generate_one_turn(self, prompt_ids):
        cues = cues_in(self.tokenizer.decode(prompt_ids))
        self.episodes += len(cues) == 1
        word = ["crash", ANSWERS[cues[-1]], "no", "no"][self.episodes % 4]
        ids = [*self.tokenizer.encode(word), self.tokenizer.eos_token_id]
        return TurnRecord(prompt_ids, ids, [-0.5] * len(ids))


def flat_bonus(completions, **kwargs):
    return [100.0 if not each[0]["content"] else 1.0 for each in completions]
