"""The generated tokens that plain GRPO, a tree and equal states each need to reach a set score."""

import asyncio
import statistics
import sys
from bisect import bisect
from dataclasses import replace

import rollout
from rollout_envs.builtin.server import serve

from .table import at_most, show
from .tree_learner import Setting, draws, spread_of, train
from .tree_protocol import CASES, HELD_OUT, REPORTED_SEEDS
from .tree_tuning import Simulation

TUNED = {  # as `python -m benchmarks.tree_tuning` prints them
    "doors": [
        Setting("grpo", rate=0.1, group_size=16, groups=2, scale=True),
        Setting("tree", rate=0.05, group_size=64, groups=1, scale=False, first=3, every=3, width=4),
        Setting("states", rate=0.1, group_size=16, groups=2, scale=True),
    ],
    "catch": [
        Setting("grpo", rate=0.05, group_size=4, groups=16, scale=True),
        Setting("tree", rate=0.012, group_size=8, groups=1, scale=False, first=3, every=2, width=3),
        Setting("states", rate=0.025, group_size=4, groups=8, scale=True),
    ],
}
MORE_SEEDS = range(200, 300)  # neither tuned on nor reported, since a median of five is noisy


class Collector:
    """Plays through `collect`, against the env's server on loopback."""

    def __init__(self, name, pool):
        self.name, self.pool = name, pool
        [self.field] = CASES[name].env.action_model.model_fields

    def policy(self, model, seed, size):
        self.generated, numbers = 0, {}

        async def decide(episode):
            if (task := episode.task["seed"]) not in numbers:
                numbers[task] = draws(seed, task, size)
            last = episode.steps[-1].decision if episode.steps else None
            prompt = [*last.prompt_ids, *last.completion_ids] if last else []
            prompt += model.encode(episode.observation)
            number = numbers[task][episode.sample][len(episode.steps)]
            token = bisect(model.edges[model.window(prompt)], number)
            self.generated += 1
            return rollout.Decision({self.field: token}, prompt_ids=prompt, completion_ids=[token])

        return decide

    async def play(self, model, setting, seed, tasks):
        async with rollout.collect(
            self.pool,
            self.policy(model, seed, setting.group_size),
            [{"seed": task} for task in tasks],
            group_size=setting.group_size,
            drop_uniform=True,
            tree=setting.tree(self.name),
            credit="states" if setting.method == "states" else None,
        ) as playing:
            groups = [group async for group in playing]
        groups.sort(key=lambda group: group.episodes[0].task_index)
        return self.generated, [t for each in groups for t in self.tokens(model, setting, each)]

    def tokens(self, model, setting, group):
        spread, advantages = spread_of(group, setting), group.advantages(scale=setting.scale)
        for episode, of_episode in zip(group.episodes, advantages, strict=True):
            for row in rollout.training_rows(episode):
                for at, token in enumerate(row.completion_ids):
                    if row.mask[at]:
                        window = model.window(row.prompt_ids + row.completion_ids[:at])
                        is_plain = setting.method == "grpo"
                        yield window, token, of_episode if is_plain else row.advantages[at] / spread

    async def wins(self, model, seed, may_lose):
        tasks = [{"seed": task} for task in HELD_OUT]
        async with rollout.collect(self.pool, self.policy(model, seed, 1), tasks) as groups:
            async for group in groups:
                if (may_lose := may_lose - (group.mean < 1)) < 0:
                    return False
        return True


async def measure(name, setting, seed):
    async with (
        serve(CASES[name].env) as url,
        rollout.Pool(url, size=16, resume="replay", reuse=True) as pool,
    ):
        result = await train(Collector(name, pool), name, setting, seed)
    if setting in TUNED[name]:
        simulated = await train(Simulation(name), name, setting, seed)
        assert result == simulated, f"tuning simulates something else: {result}, but {simulated}"
    print(name, setting.method, seed, result, file=sys.stderr, flush=True)
    return result


def main(name):
    rows, medians = [], {}
    for setting in [*TUNED[name], replace(TUNED[name][0], method="default tree")]:
        results = [asyncio.run(measure(name, setting, seed)) for seed in REPORTED_SEEDS]
        median = medians[setting.method] = statistics.median(each.tokens for each in results)
        first = statistics.median(each.until_first_update or each.tokens for each in results)
        cells = [f"{each.tokens:,}" if each.is_reached else "never" for each in results]
        ratio = f"{median / medians['grpo']:.2f}x"
        rows.append([setting.method, *cells, f"{median:,}", ratio, f"{first:,}"])
    seeds = [f"seed {seed}" for seed in REPORTED_SEEDS]
    title = f"Tokens until {CASES[name].target:.0%} of the held-out tasks of {name} are won"
    show(title, ["method", *seeds, "median", "over GRPO", "median until the first update"], rows)
    print("\nThe tree needs", at_most(medians["tree"] / medians["grpo"], 0.5))


def simulate(name):
    rows, medians = [], {}
    for setting in TUNED[name]:
        results = [asyncio.run(train(Simulation(name), name, setting, s)) for s in MORE_SEEDS]
        low, median, high = statistics.quantiles([each.tokens for each in results])
        medians[setting.method] = median
        first = statistics.median(each.until_first_update or each.tokens for each in results)
        cells = [f"{median:,.0f}", f"{low:,.0f} to {high:,.0f}", f"{median / medians['grpo']:.2f}x"]
        never = sum(not each.is_reached for each in results)
        rows.append([setting.method, *cells, never, f"{first:,.0f}"])
    header = ["method", "median", "quartiles", "over GRPO", "never", "until the first update"]
    show(f"The same for {len(MORE_SEEDS)} more seeds, in the simulation", header, rows)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        main(name)
        simulate(name)
