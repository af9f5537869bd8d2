"""Asynchronous GRPO on two hosted envs, on a CPU. Kill it and run it again, and it goes on.

python examples/grpo_async.py runs/async
rollout report runs/async
"""

import itertools
import sys
from pathlib import Path

import torch
from torch import nn

import rollout

STEPS, GROUPS, GROUP_SIZE = 60, 8, 8
ENVS = Path(__file__).with_name("digit_envs.py")


class TinyModel(nn.Module):
    """A language model over bytes. Your own would go here."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, 32), nn.Linear(64, 256)
        self.core = nn.GRU(32, 64, batch_first=True)
        self.register_buffer("unsayable", torch.tensor([chr(i) not in "0123" for i in range(256)]))

    def forward(self, sequences):
        """Return the logprobs of the next token at every position."""
        ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), batch_first=True)
        logits = self.head(self.core(self.embed(ids))[0])
        return logits.masked_fill(self.unsayable, -1e9).log_softmax(-1)

    @torch.no_grad()
    def play(self, episodes):
        prompts = []
        for episode in episodes:  # the model's own tokens are kept, and the env's are added
            last = episode.steps[-1].decision if episode.steps else None
            before = [*last.prompt_ids, *last.completion_ids] if last else []
            prompts.append(before + list(episode.observation["text"].encode()))
        for prompt, logprobs in zip(prompts, self(prompts), strict=True):
            token = logprobs[len(prompt) - 1].exp().multinomial(1).item()
            yield rollout.Decision(
                {"digit": int(chr(token))},
                prompt_ids=prompt,
                completion_ids=[token],
                logprobs=[logprobs[len(prompt) - 1, token].item()],
            )


def loss_of(model, groups):
    rows = [
        (row, advantage)
        for group in groups
        for episode, advantage in zip(group.episodes, group.advantages(), strict=True)
        if advantage is not None  # a lost episode is in neither the loss nor the baseline
        for row in rollout.training_rows(episode)
    ]
    total, logprobs = 0, model([row.prompt_ids + row.completion_ids for row, _ in rows])
    for (row, advantage), scores in zip(rows, logprobs, strict=True):
        scores = scores[len(row.prompt_ids) - 1 :][: len(row.completion_ids)]
        now = scores[range(len(scores)), row.completion_ids]
        ratio = (now - torch.tensor(row.logprobs)).exp()  # older weights may have played it
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        gain = gain - 0.2 * (scores.exp() * scores).sum(-1)  # keeps it exploring
        total -= (gain * torch.tensor(row.mask)).sum()
    return total / len(rows)


def main(out):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, checkpoint = TinyModel(), out / "checkpoint.pt"
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    policy = rollout.batched(lambda episodes: list(model.play(episodes)))

    def tasks():
        return ({"seed": seed} for seed in itertools.count())

    add, repeat = (rollout.SyncPool(f"local:{ENVS}:{env}", size=16) for env in ("AddOne", "Repeat"))
    mix = rollout.Mix({"add": (add, tasks(), 1), "repeat": (repeat, tasks(), 1)})
    with (
        add,
        repeat,
        rollout.SyncFeeder(mix, policy, group_size=GROUP_SIZE, out=out) as feeder,
    ):
        parts = {"model": model, "optimizer": optimizer, "feeder": feeder}
        for name, state in torch.load(checkpoint).items() if checkpoint.exists() else ():
            parts[name].load_state_dict(state)
        while feeder.version < STEPS:
            loss_of(model, feeder.take(GROUPS)).backward()  # the next groups play meanwhile
            with feeder.updating():
                optimizer.step()
            optimizer.zero_grad()
            if feeder.version % 10 == 0:
                torch.save(
                    {name: each.state_dict() for name, each in parts.items()}, out / "new.pt"
                )
                (out / "new.pt").replace(checkpoint)  # atomic, so a kill leaves a whole file
                metrics = feeder.metrics()
                rewards = (
                    f"{name} {metrics[f'{name}/episodes/reward']:.2f}" for name in mix.weights
                )
                print(f"step {feeder.version}:", *rewards, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/async"))
