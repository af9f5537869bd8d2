"""A tiny model learns OpenSpiel's tic-tac-toe by self-play, and then plays a random opponent.

It never meets that opponent in training, and it is measured as it samples, not at its best move.
"""

import asyncio
import itertools
import random
import warnings
from collections import Counter, defaultdict
from time import process_time

import torch
from scipy.stats import binomtest

import rollout
from rollout import Decision, Players

from .self_play_env import TicTacToe
from .table import show

TURN = "observation.player"
SEATS = ("0", "1")
SEEDS, UPDATES, GROUPS, GROUP_SIZE, GAMES = (0, 1, 2), 60, 2, 32, 1000
MARKS, CELLS = ".xo", 9
TARGET = 15


class Model(torch.nn.Module):
    """Reads a token for each cell, and writes one token: an empty cell."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.seed = seed
        self.embedding = torch.nn.Embedding(CELLS * len(MARKS), 256)
        self.head = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(256, CELLS))
        torch.nn.init.normal_(self.embedding.weight, std=0.1)
        torch.nn.init.zeros_(self.head[1].weight)
        torch.nn.init.zeros_(self.head[1].bias)

    def forward(self, prompts):
        logits = self.head(self.embedding(prompts).sum(1))
        return logits.masked_fill(prompts % len(MARKS) != 0, -1e9).log_softmax(-1)

    async def decide(self, views):
        prompts = [
            [at * len(MARKS) + MARKS.index(mark) for at, mark in enumerate(it.observation["board"])]
            for it in views
        ]
        with torch.no_grad():
            chances = self(torch.tensor(prompts)).exp().tolist()
        cells = [
            generator_for(view, self.seed).choices(range(CELLS), weights)[0]
            for view, weights in zip(views, chances, strict=True)
        ]
        return [
            Decision({"action": cell}, prompt_ids=prompt, completion_ids=[cell])
            for prompt, cell in zip(prompts, cells, strict=True)
        ]


def generator_for(view, seed=None):
    """Return a generator for this turn alone, so that timing changes no result."""
    return random.Random(f"{seed} {view.task_index} {view.sample} {view.player} {len(view.steps)}")


async def at_random(view):
    return {"action": generator_for(view).choice(view.observation["legal"])}


def hosted():
    return rollout.Pool(rollout.Local(TicTacToe), size=16, reuse=True)


async def train(pool, seed, updates):
    """Return the policy after so many updates of REINFORCE, with each player's own baseline."""
    model = Model(seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    policy = rollout.batched(model.decide, max_batch=pool.size // 2, max_wait=0.002)
    players = Players({0: policy, 1: policy}, turn=TURN)
    tasks = ({"seed": each} for each in itertools.count())
    options = {"group_size": GROUP_SIZE, "max_staleness": 0}
    async with rollout.Feeder(pool, players, tasks, **options) as feeder:
        for update in range(updates):
            episodes = [each for group in await feeder.take(GROUPS) for each in group.episodes]
            episodes.sort(key=lambda each: (each.task_index, each.sample))
            rows = [row for each in episodes for row in rollout.training_rows(each)]
            async with feeder.updating():
                logprobs = model(torch.tensor([row.prompt_ids for row in rows]))
                chosen = logprobs.gather(1, torch.tensor([row.completion_ids for row in rows]))
                gain = (torch.tensor([row.advantages for row in rows]) * chosen).mean()
                entropy = -(logprobs.exp() * logprobs).sum(1).mean()
                optimizer.zero_grad()
                # Without a large bonus at first, both sides settle on one game and learn no other.
                (-gain - 0.4 * (1 - update / updates) * entropy).backward()
                optimizer.step()
    return policy


async def against_random(pool, policy, games):
    """Count the policy's scores in so many games in each seat."""
    players = Players({"policy": policy, "random": at_random}, turn=TURN, seats=SEATS)
    scores = defaultdict(Counter)
    async with rollout.collect(pool, players, episodes=games * len(SEATS)) as groups:
        async for group in groups:
            [episode] = group.episodes
            scores[episode.seats["policy"]][episode.rewards["policy"]] += 1
    return scores


def share(scores, score):
    return scores[score] / scores.total()


def with_interval(scores):
    low, high = binomtest(scores[1], scores.total()).proportion_ci(method="wilson")
    return f"{share(scores, 1):.1%} ({low:.1%} to {high:.1%})"


async def main():
    warnings.filterwarnings("ignore", "identical_tasks")  # every game starts from an empty board
    rows = []
    async with hosted() as pool:
        chance = await against_random(pool, at_random, 2 * GAMES)
        for seat in SEATS:
            scores = chance[seat]
            rows.append(("random", seat, with_interval(scores), f"{share(scores, -1):.1%}", "", ""))
        for seed in SEEDS:
            learned = await against_random(pool, await train(pool, seed, UPDATES), GAMES)
            for seat in SEATS:
                scores = learned[seat]
                gain = 100 * (share(scores, 1) - share(chance[seat], 1))
                verdict = f"{TARGET} or more: {'met' if gain >= TARGET else 'MISSED'}"
                lost, name = f"{share(scores, -1):.1%}", f"self-play, seed {seed}"
                rows.append((name, seat, with_interval(scores), lost, f"{gain:+.1f}", verdict))
    games = UPDATES * GROUPS * GROUP_SIZE
    header = ("policy", "seat", "wins (95% interval)", "losses", "points over random", "target")
    show(f"Against a random opponent, after {games:,} games of self-play", header, rows)
    print(f"\nThis process used {process_time():.0f} s of CPU.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    asyncio.run(main())
