"""Envs for trees: one whose true values can be computed, and one that keeps its past in a file."""

import hashlib
import random
import subprocess
from functools import cache
from pathlib import Path

LENGTH = 4
UP = 0.6
"""How often `climber` goes up."""


class Cliff:
    """Pays the height after four moves. An episode that goes below 0 ends at once, unpaid."""

    def reset(self, seed=0):
        self.height = self.moves = 0
        return {"height": 0, "moves": 0}

    def step(self, action: dict):
        self.height += action["by"]
        self.moves += 1
        done = self.height < 0 or self.moves == LENGTH
        return {"height": self.height, "moves": self.moves}, max(self.height, 0) / 4 * done, done


@cache
def true_value(height, moves):
    if height < 0 or moves == LENGTH:
        return max(height, 0) / 4
    return UP * true_value(height + 1, moves + 1) + (1 - UP) * true_value(height - 1, moves + 1)


async def climber(episode):
    draw = random.Random(f"{episode.task_index} {episode.sample} {len(episode.steps)}").random()
    return {"by": 1 if draw < UP else -1}


class Diary:
    """Appends each action to a file, after a secret that no seed decides and no reply shows."""

    def reset(self, seed=0, length=6, child_from=None):
        self.left, self.child_from = length, child_from
        Path("diary").write_text(f"{random.SystemRandom().random()}\n")
        return {}

    def step(self, action: dict):
        with open("diary", "a") as diary:
            diary.write(f"{action['word']}\n")
        self.left -= 1
        if self.left == self.child_from:
            self.child = subprocess.Popen("cat", stdin=subprocess.PIPE)
        digest = hashlib.sha256(Path("diary").read_bytes()).hexdigest()
        return {"digest": digest}, int(digest[0], 16) / 15 * (not self.left), not self.left


async def diarist(episode):
    return {"word": f"{episode.sample}.{len(episode.steps)}"}


def is_a_true_diary(episode):
    """Whether its file holds its own actions alone, and each reply is that of the file so far."""
    secret, *lines = (episode.files / "diary").read_text().splitlines(keepends=True)
    digests = [
        hashlib.sha256("".join([secret, *lines[:count]]).encode()).hexdigest()
        for count in range(1, len(lines) + 1)
    ]
    return lines == [f"{step.action['word']}\n" for step in episode.steps] and digests == [
        step.observation["digest"] for step in episode.steps
    ]
