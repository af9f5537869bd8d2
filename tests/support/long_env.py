"""A hosted env of 50 steps, whose observations and files depend on every action."""

from pathlib import Path


class LongEnv:
    def reset(self, seed=0):
        self.total, self.steps = seed, 0
        Path("added.txt").write_text("")
        return {"task": seed, "step": 0, "total": seed}

    def step(self, action: dict):
        add = action["add"]
        with Path("added.txt").open("a") as file:
            file.write(f"{add}\n")
        self.total, self.steps = self.total * 31 % 1009 + add, self.steps + 1
        seen = {"step": self.steps, "total": self.total}
        return seen, float(self.total % 2), self.steps == 50, {}
