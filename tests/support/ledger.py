"""An env that an environment variable changes in one small way."""

import os
import time


class Ledger:
    def reset(self, seed=0):
        self.seed, self.turn, self.change = seed, 0, os.environ.get("CHANGE")
        return self.observe()

    def step(self, action):
        self.turn += 1
        if self.change == "crash" and (self.seed, self.turn) == (3, 2):
            raise ValueError("no such account")
        if self.change == "exit" and (self.seed % 2, self.turn) == (1, 2):
            os._exit(1)
        return self.observe(), action["add"] * self.pays(), self.turn == 9

    def pays(self):
        return 2 if self.change in ("pay", "both") else 1

    def state(self):
        return {"audit": 7 if self.change == "state" else 5}

    def observe(self):
        wrong = self.change in ("field", "both") and (self.seed, self.turn) == (13, 7)
        clock = {"at": time.time()} if self.change == "clock" else {}
        return {"books": {"total": self.seed + self.turn + wrong}, **clock}
