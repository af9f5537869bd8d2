"""GRPO with tree rollouts, on a CPU: python examples/grpo_tree.py [SEED]

`builtin:doors` pays only after ten right doors in a row, which random play finds once in 59,049
episodes. A tree forks the episodes that get far, and tries again from there.
"""

import asyncio
import sys

import torch
from torch import nn

import rollout

TREE = rollout.Tree(at=[4, 6, 8], width=6)
STEPS, GROUP_SIZE = 300, 128
DOORS = b"012"


class TinyModel(nn.Module):
    """A language model over bytes, which reads only the last one. Your own would go here."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, 64), nn.Linear(64, len(DOORS), bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, ids):
        """Return the logprobs of the doors after each token."""
        return self.head(self.embed(torch.tensor(ids)).tanh()).log_softmax(-1)

    async def play(self, episode):
        last = episode.steps[-1].decision if episode.steps else None
        prompt = [*last.prompt_ids, *last.completion_ids] if last else []
        prompt += episode.observation["sign"].encode()
        with torch.no_grad():
            door = self(prompt[-1]).exp().multinomial(1).item()
        return rollout.Decision({"door": door}, prompt_ids=prompt, completion_ids=[DOORS[door]])


def loss_of(model, rows):
    before, doors, advantages = [], [], []
    for row in rows:
        ids = row.prompt_ids[-1:] + row.completion_ids
        for at, is_trained in enumerate(row.mask):
            if is_trained:
                before.append(ids[at])
                doors.append(DOORS.index(ids[at + 1]))
                advantages.append(row.advantages[at])  # its own step's, not the episode's
    logprobs = model(before)[range(len(doors)), doors]
    return -(torch.tensor(advantages) * logprobs).mean()


async def held_out_score(pool, model):
    tasks = [{"seed": 10**9 + number} for number in range(100)]
    async with rollout.collect(pool, model.play, tasks) as groups:
        return sum([group.mean async for group in groups]) / len(tasks)


async def main(seed):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    model, tokens = TinyModel(), 0
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    async with rollout.Pool("builtin:doors", size=16, reuse=True) as pool:
        for step in range(STEPS):
            if step % 5 == 0:
                score = await held_out_score(pool, model)
                print(f"{tokens:6} tokens generated: {score:.0%} of held-out tasks won", flush=True)
                if score >= 0.9:
                    break
            async with rollout.collect(
                pool, model.play, [{"seed": step}], tree=TREE, group_size=GROUP_SIZE
            ) as groups:
                [group] = [group async for group in groups]
            rows = [row for episode in group.episodes for row in rollout.training_rows(episode)]
            tokens += sum(sum(row.mask) for row in rows)  # a shared turn is in one row's mask
            if not group.uniform:
                optimizer.zero_grad()
                loss_of(model, rows).backward()
                optimizer.step()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 0))
