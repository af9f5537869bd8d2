"""An env that writes what it is told to, and scorers that read it."""

import os
import subprocess
import tempfile
from pathlib import Path

from rollout import EndEpisode


class Writer:
    def reset(self, seed=0):
        return {"seed": seed}

    def step(self, action: dict):
        if "shell" in action:
            subprocess.run(action["shell"], shell=True, check=True)
        if "note" in action:
            Path(tempfile.gettempdir(), "note.txt").write_text(action["note"])
        if action.get("then") == "raise":
            raise RuntimeError("the step broke")
        if action.get("then") == "exit":
            os._exit(1)
        return {}, 1.0, action.get("then") != "go on"


class Prepares(Writer):
    """Writes as it is built and as it is reset."""

    def __init__(self):
        Path("built").touch()

    def reset(self, seed=0):
        Path(f"reset-{seed}").touch()
        return {}


class PreparesWithAChild(Prepares):
    def __init__(self):
        super().__init__()
        self.child = subprocess.Popen("cat", stdin=subprocess.PIPE)


class PreparesAndCounts(Prepares):
    resets = 0

    def reset(self, seed=0):
        self.resets += 1
        return super().reset(seed) | {"problem": self.resets}


async def sign(episode):
    return {"shell": f"touch sample-{episode.sample}"}


def in_folder(folder):
    """Make a folder for the env, and return its spec."""
    folder.mkdir()
    (folder / "app.py").write_text("from tests.support.writing_envs import Writer as app\n")
    (folder / "old.txt").write_text("from before")
    return str(folder)


async def as_told(episode):
    """Play the task's `action`, and give up if that does not end the episode."""
    if episode.steps:
        raise EndEpisode("it gives up")
    return episode.meta["action"]


async def answer_with_seed(episode):
    seed = episode.task["seed"]
    return {"shell": f"echo {seed} > answer.txt; touch only-{seed}; rm old.txt", "note": "hello"}


def answer(episode):
    return int((episode.files / "answer.txt").read_text())


def has_answer(episode):
    return bool(episode.files and (episode.files / "answer.txt").exists())
