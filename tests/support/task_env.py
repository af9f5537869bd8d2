"""A real OpenEnv server whose env has the Task API."""

from tests.support.history_env import HistoryEnv, env_app

SPLITS = {"train": 40, "test": 6, "empty": 0}


class TaskEnv(HistoryEnv):
    def list_splits(self):
        return list(SPLITS)

    def num_tasks(self, split):
        return SPLITS[split]

    async def reset_async(self, split, index, **kwargs):
        return self.reset(f"{split}-{index}", length=2)


def app():
    return env_app(TaskEnv, 64)


def plain():
    return env_app(HistoryEnv, 8)
