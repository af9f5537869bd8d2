"""A `RolloutLoop` under trl's own async loop, with a script in place of vLLM."""

import asyncio
import itertools
import queue
import threading
from types import SimpleNamespace

from accelerate import PartialState
from trl import AsyncGRPOConfig
from trl.trainer.async_grpo_trainer import RolloutSample, TurnRecord, _reduce_metric

from rollout import Mix
from rollout.trainers.trl import RolloutLoop, Rollouts
from tests.support.trl_rigs import chat_tokenizer

GROUP = 4


def by_async_loop(
    url, out, tasks, script, steps, rewards, /, *, served=None, version=None, **options
):
    """trl's own loop, in this process. Its trainer's rule reduces all the figures at once.

    In place of a script, `served` has a vLLM server's `url`, its `model` and its `tokenizer`.
    The `value` of `version` is that of the weights. trl plays `at_once` episodes at a time.
    `base` is a user's subclass of the loop.
    """
    at_once, base = options.pop("at_once", GROUP), options.pop("base", RolloutLoop)
    begun, size = itertools.count(), {} if isinstance(url, Mix) else {"size": 1}

    class Loop(base):
        env = Rollouts(url, **size, **{"instructions": "", **options})

        async def _init_kv_cap(self):
            """There is no vLLM server to ask."""

        def _fits_token_allowance(self):
            return next(begun) < 2 * steps

        async def _control_loop(self, stop_event):
            while self._total_groups_scored < 2 * steps:
                await asyncio.sleep(0.01)
            stop_event.set()

        async def generate_one_turn(self, prompt_ids):
            text = script(self.tokenizer.decode(prompt_ids))
            ids = [*self.tokenizer.encode(text), self.tokenizer.eos_token_id]
            return TurnRecord(prompt_ids, ids, [-0.5] * len(ids))

    PartialState()
    tokenizer, samples, metrics = chat_tokenizer(), queue.Queue(), queue.Queue()
    settings = {"num_generations": GROUP, "max_concurrent_rollouts": at_once}
    if served:
        del Loop.generate_one_turn
        tokenizer, settings["vllm_server_base_url"] = served.tokenizer, served.url
    settings["score_centering"] = False  # it needs more of the sampler than a script has
    loop = Loop(
        config=AsyncGRPOConfig(str(out), use_cpu=True, bf16=False, **settings),
        model_name=served.model if served else "scripted",
        dataset=Rollouts.dataset(tasks),
        reward_funcs=list(rewards),
        processing_class=tokenizer,
        eos_token_ids=[tokenizer.eos_token_id],
        rollout_buffer=samples,
        metrics_queue=metrics,
        model_version_value=version or SimpleNamespace(value=0),
        token_allowance=SimpleNamespace(value=0),
        heartbeat_value=SimpleNamespace(value=0),
        failed_event=threading.Event(),
        exception_info_queue=queue.Queue(),
    )
    loop._loop.close()  # `run` makes its own, and ends the tasks that an error leaves
    asyncio.run(loop._run_loops(loop._stop_event))

    def logged(name):
        values = [each[name] for each in metrics.queue if name in each]
        return [_reduce_metric(name, values)] if values else []

    rows = [each for each in samples.queue if isinstance(each, RolloutSample)]
    return SimpleNamespace(logged=logged, advantages=[each.advantage for each in rows], rows=rows)
